//! The PTX instructions that this project's kernels and candle's use, as the PTX ISA defines them.

mod arithmetic;
mod barriers;
mod memory;
mod tensor_cores;

pub use barriers::{Barrier, MemoryBarrier};

use crate::block::Block;
use crate::compiler::{Compiler, Control, Operation};
use crate::parser::Statement;
use crate::warp::{Mask, Register, Warp};

/// The registers of each operand.
type Operands = Vec<Vec<Register>>;

pub fn compile(compiler: &mut Compiler, statement: &Statement) -> Option<Operation> {
    let opcode: Vec<&str> = statement.opcode.iter().map(String::as_str).collect();
    let parameter = statement.operands.get(1).and_then(|address| compiler.find_parameter(address.first()?));
    let resolve = |operand: &Vec<String>| operand.iter().map(|name| compiler.get_register(name)).collect();
    let operands: Operands = statement.operands.iter().map(resolve).collect();
    match opcode[0] {
        "ld" | "st" | "cp" => memory::compile(&opcode, operands, parameter),
        "bar" | "mbarrier" | "griddepcontrol" | "fence" | "setmaxnreg" => barriers::compile(&opcode, operands),
        "ldmatrix" | "mma" | "wgmma" => tensor_cores::compile(&opcode, operands),
        _ => arithmetic::compile(&opcode, operands),
    }
}

/// An instruction that neither branches nor blocks.
fn create_operation(execute: impl Fn(&mut Warp, &mut Block, Mask) + Send + Sync + 'static) -> Option<Operation> {
    Some(Box::new(move |warp, block, mask| {
        execute(warp, block, mask);
        Control::Continue
    }))
}

/// The sum of an address operand's base and offset.
#[inline]
fn get_address(warp: &Warp, operand: &[Register], lane: usize, alignment: usize) -> u64 {
    let address = operand.iter().fold(0u64, |sum, &register| sum.wrapping_add(warp.registers[register][lane]));
    assert!(address & (alignment as u64 - 1) == 0, "address {address:#x} is not aligned to {alignment} bytes");
    address
}

#[inline]
fn get_shared_address(warp: &Warp, operand: &[Register], lane: usize, alignment: usize) -> usize {
    get_address(warp, operand, lane, alignment) as u32 as usize
}

pub fn decode_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds to nearest, ties to even.
pub fn encode_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fff } else { ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
}
