//! Instructions that read and write only registers. Approximate ones are computed exactly.

use std::array::from_fn;

use super::{Operands, create_operation, decode_bf16, encode_bf16};
use crate::compiler::Operation;
use crate::warp::WARP_SIZE;

/// A type that a 64-bit register holds. Readers truncate, and a predicate is bit 0.
trait Value: Copy {
    fn decode(bits: u64) -> Self;
    fn encode(self) -> u64;
}

macro_rules! implement_value {
    ($($type:ty),+: $decode:expr, $encode:expr) => {$(
        impl Value for $type {
            #[inline(always)]
            fn decode(bits: u64) -> Self {
                $decode(bits)
            }
            #[inline(always)]
            fn encode(self) -> u64 {
                $encode(self)
            }
        }
    )+};
}
implement_value!(u16, i16, u32, i32, i64: |bits| bits as Self, |value| value as u64);
implement_value!(u64: u64::from, u64::from);
implement_value!(bool: |bits| bits & 1 == 1, u64::from);
implement_value!(f32: |bits| f32::from_bits(bits as u32), |value: f32| value.to_bits().into());
implement_value!(f64: f64::from_bits, f64::to_bits);

/// An operation that computes the first of `$registers` from the others, in each lane.
macro_rules! map_lanes {
    ($registers:ident, |$($source:ident: $type:ty),+| $result:expr) => {{
        let [destination, $($source),+] = $registers[..] else { return None };
        create_operation(move |warp, _, mask| {
            $(let $source = &warp.registers[$source];)+
            let values = from_fn(|lane| {
                $(let $source = <$type>::decode($source[lane]);)+
                Value::encode($result)
            });
            warp.write_register(destination, mask, values);
        })
    }};
}

/// Evaluates `$body` with `$alias` as the Rust type for the PTX type `$name`.
macro_rules! with_type {
    (integer $name:expr, $alias:ident, $body:expr) => {
        with_type!($name, $alias, $body; "b16" | "u16" => u16, "s16" => i16, "b32" | "u32" => u32, "s32" => i32,
            "b64" | "u64" | "pred" => u64, "s64" => i64)
    };
    (float $name:expr, $alias:ident, $body:expr) => { with_type!($name, $alias, $body; "f32" => f32, "f64" => f64) };
    (number $name:expr, $alias:ident, $body:expr) => {
        if $name.starts_with('f') { with_type!(float $name, $alias, $body) } else { with_type!(integer $name, $alias, $body) }
    };
    ($name:expr, $alias:ident, $body:expr; $($pattern:pat => $type:ty),+) => {
        match $name {
            $($pattern => {
                type $alias = $type;
                $body
            })+
            _ => None,
        }
    };
}

pub fn compile(opcode: &[&str], operands: Operands) -> Option<Operation> {
    let registers = operands.concat();
    let (&type_name, mnemonic) = opcode.split_last()?;
    match mnemonic {
        ["mov"] if operands[0].len() == 2 => compile_unpack(registers, type_name),
        ["mov"] if operands[1].len() == 2 && type_name == "b64" => {
            map_lanes!(registers, |low: u32, high: u64| u64::from(low) | high << 32)
        }
        ["mov"] if operands[1].len() == 2 => map_lanes!(registers, |low: u16, high: u32| u32::from(low) | high << 16),
        ["mov"] | ["cvta", "to", "global"] | ["cvta", "global"] => map_lanes!(registers, |a: u64| a),
        ["selp"] => map_lanes!(registers, |a: u64, b: u64, condition: bool| if condition { a } else { b }),
        ["setp", comparison] => with_type!(number type_name, T, compile_comparison::<T>(comparison, registers)),
        ["shfl", "sync", mode] => compile_shuffle(mode, operands),
        ["cvt", conversion @ ..] => compile_conversion(conversion, type_name, registers),
        ["fma", "rm"] if type_name == "f32" => map_lanes!(registers, |a: f32, b: f32, c: f32| {
            let exact = f64::from(a).mul_add(b.into(), c.into());
            if f64::from(exact as f32) > exact { (exact as f32).next_down() } else { exact as f32 }
        }),
        _ if type_name.starts_with('f') => compile_float(mnemonic, type_name, registers),
        _ => compile_integer(mnemonic, type_name, registers),
    }
}

fn compile_float(mnemonic: &[&str], type_name: &str, registers: Vec<usize>) -> Option<Operation> {
    if !mnemonic[1..].iter().all(|modifier| ["rn", "approx", "ftz"].contains(modifier)) {
        return None;
    }
    with_type!(float type_name, T, match mnemonic[0] {
        "add" => map_lanes!(registers, |a: T, b: T| a + b),
        "sub" => map_lanes!(registers, |a: T, b: T| a - b),
        "mul" => map_lanes!(registers, |a: T, b: T| a * b),
        "div" => map_lanes!(registers, |a: T, b: T| a / b),
        "fma" => map_lanes!(registers, |a: T, b: T, c: T| a.mul_add(b, c)),
        "min" => map_lanes!(registers, |a: T, b: T| a.min(b)),
        "max" => map_lanes!(registers, |a: T, b: T| a.max(b)),
        "copysign" => map_lanes!(registers, |sign: T, magnitude: T| magnitude.copysign(sign)),
        "neg" => map_lanes!(registers, |a: T| -a),
        "abs" => map_lanes!(registers, |a: T| a.abs()),
        "rcp" => map_lanes!(registers, |a: T| a.recip()),
        "sqrt" => map_lanes!(registers, |a: T| a.sqrt()),
        "rsqrt" => map_lanes!(registers, |a: T| a.sqrt().recip()),
        "ex2" => map_lanes!(registers, |a: T| a.exp2()),
        _ => None,
    })
}

fn compile_integer(mnemonic: &[&str], type_name: &str, registers: Vec<usize>) -> Option<Operation> {
    with_type!(integer type_name, T, match mnemonic {
        ["add"] => map_lanes!(registers, |a: T, b: T| a.wrapping_add(b)),
        ["sub"] => map_lanes!(registers, |a: T, b: T| a.wrapping_sub(b)),
        ["mul", "lo"] => map_lanes!(registers, |a: T, b: T| a.wrapping_mul(b)),
        ["mad", "lo"] => map_lanes!(registers, |a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c)),
        // `encode` extends a value to 64 bits by its own signedness.
        ["mul", "wide"] => map_lanes!(registers, |a: T, b: T| a.encode().wrapping_mul(b.encode())),
        ["mad", "wide"] => map_lanes!(registers, |a: T, b: T, c: u64| a.encode().wrapping_mul(b.encode()).wrapping_add(c)),
        ["div"] => map_lanes!(registers, |a: T, b: T| a.checked_div(b).unwrap_or(!0)),
        ["rem"] => map_lanes!(registers, |a: T, b: T| a.checked_rem(b).unwrap_or(!0)),
        ["min"] => map_lanes!(registers, |a: T, b: T| a.min(b)),
        ["max"] => map_lanes!(registers, |a: T, b: T| a.max(b)),
        ["neg"] => map_lanes!(registers, |a: T| a.wrapping_neg()),
        ["and"] => map_lanes!(registers, |a: T, b: T| a & b),
        ["or"] => map_lanes!(registers, |a: T, b: T| a | b),
        ["xor"] => map_lanes!(registers, |a: T, b: T| a ^ b),
        ["not"] => map_lanes!(registers, |a: T| !a),
        ["shl"] => map_lanes!(registers, |a: T, shift: u32| a.unbounded_shl(shift)),
        ["shr"] => map_lanes!(registers, |a: T, shift: u32| a.unbounded_shr(shift)),
        ["bfi"] => map_lanes!(registers, |field: T, base: T, start: u32, length: u32| {
            let mask = (!T::unbounded_shl(!0, length)).unbounded_shl(start);
            base & !mask | field.unbounded_shl(start) & mask
        }),
        _ => None,
    })
}

fn compile_comparison<T: Value + PartialOrd>(comparison: &str, registers: Vec<usize>) -> Option<Operation> {
    // Whether it is true for operands that are less, equal, greater and unordered.
    let less = ["lt", "le", "ne"].contains(&&comparison[..2]);
    let equal = ["eq", "le", "ge"].contains(&&comparison[..2]);
    let greater = ["gt", "ge", "ne"].contains(&&comparison[..2]);
    let unordered = comparison.ends_with('u');
    if !(less || equal || greater) {
        return None;
    }
    map_lanes!(registers, |a: T, b: T| {
        less & (a < b) | equal & (a == b) | greater & (a > b) | unordered & a.partial_cmp(&b).is_none()
    })
}

// The macro generates every pair of types, including a type with itself.
#[allow(clippy::unnecessary_cast)]
fn compile_conversion(conversion: &[&str], source: &str, registers: Vec<usize>) -> Option<Operation> {
    match (conversion, source) {
        (["rn", "bf16x2"], "f32") => {
            map_lanes!(registers, |high: f32, low: f32| u32::from(encode_bf16(high)) << 16 | encode_bf16(low) as u32)
        }
        (["rn", "bf16"], "f32") => map_lanes!(registers, |a: f32| encode_bf16(a)),
        (["f32"], "bf16") => map_lanes!(registers, |a: u16| decode_bf16(a)),
        (["sat", "f32"], "f32") => map_lanes!(registers, |a: f32| if a > 0.0 { a.min(1.0) } else { 0.0 }),
        (&["rni", target], _) => {
            with_type!(float source, S, with_type!(number target, T, map_lanes!(registers, |a: S| a.round_ties_even() as T)))
        }
        (&["rzi", target], _) => {
            with_type!(float source, S, with_type!(number target, T, map_lanes!(registers, |a: S| a.trunc() as T)))
        }
        (&["rn", target] | &[target], _) => {
            with_type!(number source, S, with_type!(number target, T, map_lanes!(registers, |a: S| a as T)))
        }
        _ => None,
    }
}

fn compile_unpack(registers: Vec<usize>, type_name: &str) -> Option<Operation> {
    let [low, high, source] = registers[..] else { return None };
    let shift = if type_name == "b64" { 32 } else { 16 };
    create_operation(move |warp, _, mask| {
        let values = warp.registers[source];
        warp.write_register(low, mask, values);
        warp.write_register(high, mask, values.map(|value| value >> shift));
    })
}

/// Only full-width shuffles, which need no clamping.
fn compile_shuffle(mode: &str, operands: Operands) -> Option<Operation> {
    let own_lane_mask = match mode {
        "bfly" => WARP_SIZE - 1,
        "idx" => 0,
        _ => return None,
    };
    create_operation(move |warp, _, mask| {
        let [source, selector, clamp, members] = from_fn(|index| &warp.registers[operands[index + 1][0]]);
        assert!(clamp[0] == 31 && members[0] as u32 == u32::MAX, "unsupported shuffle of part of a warp");
        let values = from_fn(|lane| source[(lane & own_lane_mask ^ selector[lane] as usize) % WARP_SIZE]);
        warp.write_register(operands[0][0], mask, values);
    })
}
