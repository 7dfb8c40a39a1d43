//! GGML's block formats, read as codes with no rounding of the codes themselves.

use candle_core::quantized::GgmlDType::{self, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};
use half::f16;

use super::weight_format::{CodeFormat, Column};

/// `None` for the types that are dequantised instead.
pub fn format(dtype: GgmlDType) -> Option<CodeFormat> {
    let bits = match dtype {
        Q4_0 | Q4_1 | Q4K => 4,
        Q5_0 | Q5_1 | Q5K => 5,
        Q6K => 6,
        Q8_0 => 8,
        _ => return None,
    };
    Some(CodeFormat {
        bits,
        group: if dtype == Q6K { 16 } else { 32 },
        symmetric: matches!(dtype, Q4_0 | Q5_0 | Q6K | Q8_0),
        rotated: false,
        bounded: false,
    })
}

/// Appends one row of blocks.
#[inline(always)]
pub fn read(dtype: GgmlDType, row: &[u8], Column { codes, groups }: &mut Column) {
    for block in row.chunks_exact(dtype.type_size()) {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        let start = codes.len();
        match dtype {
            Q8_0 => {
                groups.push([half(0), -128.0 * half(0)]);
                codes.extend(block[2..].iter().map(|code| code ^ 0x80));
            }
            Q4_0 | Q4_1 | Q5_0 | Q5_1 => {
                let (head, nibbles) = block.split_at(block.len() - 16);
                groups.push([
                    half(0),
                    if dtype == Q4_0 {
                        -8.0 * half(0)
                    } else if dtype == Q5_0 {
                        -16.0 * half(0)
                    } else {
                        half(2)
                    },
                ]);
                codes.extend(nibbles.iter().map(|pair| pair & 15));
                codes.extend(nibbles.iter().map(|pair| pair >> 4));
                if let (Q5_0 | Q5_1, Some(&fifths)) = (dtype, head.last_chunk()) {
                    let fifths = u32::from_le_bytes(fifths);
                    codes[start..]
                        .iter_mut()
                        .zip(0..32)
                        .for_each(|(code, bit)| *code |= (fifths >> bit & 1) as u8 * 16);
                }
            }
            Q4K | Q5K => {
                let (scale, minimum, packed, nibbles) = (half(0), half(2), &block[4..16], &block[block.len() - 128..]);
                for group in 0..8 {
                    // Sixteen 6-bit numbers in twelve bytes: the later eight keep their top bits above the first eight.
                    let [a, b] = [0, 4].map(|at| match group {
                        ..4 => packed[at + group] & 63,
                        _ => packed[group + 4] >> at & 15 | packed[at + group - 4] >> 6 << 4,
                    });
                    groups.push([scale * f32::from(a), -minimum * f32::from(b)]);
                    let pairs = nibbles[group / 2 * 32..][..32].iter().zip(&block[16..48]);
                    let fifth = u8::from(dtype == Q5K);
                    codes.extend(
                        pairs.map(|(pair, fifths)| pair >> (group % 2 * 4) & 15 | (fifths >> group & fifth) << 4),
                    );
                }
            }
            _ => {
                let scales = block[192..208].iter().map(|&scale| half(208) * f32::from(scale as i8));
                groups.extend(scales.map(|scale| [scale, -32.0 * scale]));
                for (side, quarter) in (0..8).map(|run| (run / 4, run % 4)) {
                    let pairs = block[side * 64 + quarter % 2 * 32..][..32].iter().zip(&block[128 + side * 32..][..32]);
                    codes.extend(
                        pairs.map(|(pair, tops)| pair >> (quarter / 2 * 4) & 15 | (tops >> (2 * quarter) & 3) << 4),
                    );
                }
            }
        }
    }
}
