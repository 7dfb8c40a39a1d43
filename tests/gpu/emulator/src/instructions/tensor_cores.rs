//! `ldmatrix`, `mma` and `wgmma` on bf16, with the fragment layouts of the PTX ISA.

use std::array::from_fn;

use super::{Operands, create_operation, decode_bf16, get_shared_address};
use crate::block::Block;
use crate::compiler::Operation;
use crate::warp::{Lanes, Mask, Register, Warp};

/// An 8x8 matrix. As a register, lane `l` holds columns `2 * (l % 4)` and the next of row `l / 4`.
type Matrix<T> = [[T; 8]; 8];

const ROW_SIZE: usize = 16;
const SWIZZLE_ROW_SIZE: usize = 128;

fn transpose<T: Copy>(matrix: Matrix<T>) -> Matrix<T> {
    from_fn(|row| from_fn(|column| matrix[column][row]))
}

fn unpack_fragment(lanes: &Lanes) -> Matrix<f32> {
    from_fn(|row| from_fn(|column| decode_bf16((lanes[4 * row + column / 2] >> (column % 2 * 16)) as u16)))
}

fn parse_row(bytes: &[u8]) -> [u16; 8] {
    from_fn(|column| u16::from_le_bytes([bytes[2 * column], bytes[2 * column + 1]]))
}

pub fn compile(opcode: &[&str], operands: Operands) -> Option<Operation> {
    match opcode {
        ["ldmatrix", "sync", "aligned", "m8n8", "x4", .., "shared", "b16"] => {
            compile_matrix_load(opcode.contains(&"trans"), operands)
        }
        ["mma", "sync", "aligned", "m16n8k16", "row", "col", "f32", "bf16", "bf16", "f32"] => {
            create_operation(move |warp, _, _| {
                let left = from_fn(|index| unpack_fragment(&warp.registers[operands[1][index]]));
                let right = from_fn(|index| transpose(unpack_fragment(&warp.registers[operands[2][index]])));
                multiply_accumulate(warp, &left, &right, Some(&operands[3]), &operands[0]);
            })
        }
        ["wgmma", "mma_async", "sync", "aligned", _, "f32", "bf16", "bf16"] if operands[1].len() == 4 => {
            create_operation(move |warp, block, _| execute_wgmma(warp, block, &operands))
        }
        ["wgmma", "fence", ..] => create_operation(|_, _, _| {}),
        ["wgmma", "commit_group", ..] => create_operation(|warp, _, _| warp.pending_reads.push_back(Vec::new())),
        ["wgmma", "wait_group", ..] => create_operation(move |warp, block, _| {
            while warp.pending_reads.len() > 1 + warp.registers[operands[0][0]][0] as usize {
                for range in warp.pending_reads.pop_front().unwrap() {
                    block.shared_memory.complete_read(&range, warp.get_access(None));
                }
            }
        }),
        _ => None,
    }
}

fn compile_matrix_load(is_transposed: bool, operands: Operands) -> Option<Operation> {
    create_operation(move |warp, block, _| {
        let matrices: [Matrix<u16>; 4] = from_fn(|matrix| {
            from_fn(|row| {
                let start = get_shared_address(warp, &operands[1], 8 * matrix + row, ROW_SIZE);
                parse_row(block.shared_memory.read(start..start + ROW_SIZE, warp.get_access(None), &warp.clock))
            })
        });
        for (matrix, &register) in matrices.into_iter().zip(&operands[0]) {
            let matrix = if is_transposed { transpose(matrix) } else { matrix };
            let values = matrix.as_flattened();
            let pairs = from_fn(|lane| u64::from(values[2 * lane]) | u64::from(values[2 * lane + 1]) << 16);
            warp.write_register(register, Mask::MAX, pairs);
        }
    })
}

/// `sums` (16x8) = `left` (16x16) * `right` (16x8) + `addend`. The quarters of `left` are in column-major order.
fn multiply_accumulate(
    warp: &mut Warp,
    left: &[Matrix<f32>; 4],
    right: &[Matrix<f32>; 2],
    addend: Option<&[Register]>,
    sums: &[Register],
) {
    for half in 0..2 {
        let mut tile: Matrix<f32> = addend.map_or_else(Matrix::default, |addend| {
            let lanes = [0, 1].map(|parity| &warp.registers[addend[2 * half + parity]]);
            from_fn(|row| from_fn(|column| f32::from_bits(lanes[column % 2][4 * row + column / 2] as u32)))
        });
        for inner in 0..16 {
            for (row, sums) in tile.iter_mut().enumerate() {
                let factor = left[inner / 8 * 2 + half][row][inner % 8];
                *sums = from_fn(|column| sums[column] + factor * right[inner / 8][inner % 8][column]);
            }
        }
        for parity in 0..2 {
            let values = from_fn(|lane| tile.as_flattened()[2 * lane + parity].to_bits().into());
            warp.write_register(sums[2 * half + parity], Mask::MAX, values);
        }
    }
}

/// The result is available at once, but the reads of shared memory stay pending until `wgmma.wait_group`.
fn execute_wgmma(warp: &mut Warp, block: &mut Block, operands: &Operands) {
    let [descriptor, accumulates, left_scale, right_scale, is_transposed] =
        from_fn(|index| warp.registers[operands[index + 2][0]][0]);
    assert!(descriptor >> 62 == 1 && left_scale == 1 && right_scale == 1, "unsupported wgmma swizzle or scale");
    let [start, leading_offset, stride_offset] = [0, 16, 32].map(|shift| (descriptor >> shift & 0x3fff) as usize * 16);
    let left = from_fn(|index| unpack_fragment(&warp.registers[operands[1][index]]));
    for (tile, sums) in operands[0].chunks(4).enumerate() {
        let right = from_fn(|half| {
            let first_row = start
                + match is_transposed {
                    0 => tile * stride_offset + half * ROW_SIZE,
                    _ => tile / 8 * leading_offset + tile % 8 * ROW_SIZE + half * stride_offset,
                };
            let matrix = from_fn(|row| {
                let address = first_row + row * SWIZZLE_ROW_SIZE;
                let address = address ^ (address / SWIZZLE_ROW_SIZE % 8 * ROW_SIZE);
                let range = address..address + ROW_SIZE;
                warp.pending_reads.back_mut().unwrap().push(range.clone());
                let access = warp.get_access(None).into_pending();
                parse_row(block.shared_memory.read(range, access, &warp.clock)).map(decode_bf16)
            });
            if is_transposed == 0 { transpose(matrix) } else { matrix }
        });
        multiply_accumulate(warp, &left, &right, (accumulates & 1 == 1).then_some(sums), sums);
    }
}
