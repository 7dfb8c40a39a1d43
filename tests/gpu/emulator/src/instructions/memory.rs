//! Loads, stores and asynchronous copies.

use super::{Operands, arithmetic, create_operation, get_address, get_shared_address};
use crate::block::Block;
use crate::compiler::Operation;
use crate::parser::get_type_size;
use crate::warp::{Register, Warp, iterate_lanes};

#[derive(Clone, Copy)]
enum StateSpace {
    Global,
    Shared,
    Local,
    /// Holds the index of a kernel parameter.
    Parameter(usize),
}

/// `parameter` is the kernel parameter that the second operand names, if any.
pub fn compile(opcode: &[&str], operands: Operands, parameter: Option<usize>) -> Option<Operation> {
    let space = match opcode {
        ["cp", "async", modifiers @ ..] => return compile_copy(modifiers, operands),
        [_, "global", ..] => StateSpace::Global,
        [_, "shared", ..] => StateSpace::Shared,
        [_, "local", ..] => StateSpace::Local,
        [_, "param", ..] => match parameter {
            Some(index) => StateSpace::Parameter(index),
            // The parameters of an inlined call are registers.
            None => return arithmetic::compile(&["mov", "b64"], vec![vec![operands[0][0]], vec![operands[1][0]]]),
        },
        _ => return None,
    };
    let type_name = opcode[opcode.len() - 1];
    let compile_access = match get_type_size(type_name)? {
        1 => compile_access::<1>,
        2 => compile_access::<2>,
        4 => compile_access::<4>,
        _ => compile_access::<8>,
    };
    compile_access(opcode[0] == "st", space, type_name.starts_with('s'), operands)
}

fn compile_access<const SIZE: usize>(
    is_store: bool,
    space: StateSpace,
    is_signed: bool,
    operands: Operands,
) -> Option<Operation> {
    let address = operands[usize::from(!is_store)].clone();
    let elements = operands[usize::from(is_store)].clone();
    let size = SIZE * elements.len();
    let sign_shift = if is_signed { 64 - 8 * SIZE } else { 0 };
    create_operation(move |warp, block, mask| {
        for lane in iterate_lanes(mask) {
            let mut buffer = [[0; SIZE]; 4];
            let buffer = &mut buffer[..elements.len()];
            if is_store {
                for (bytes, &register) in buffer.iter_mut().zip(&elements) {
                    bytes.copy_from_slice(&warp.registers[register][lane].to_le_bytes()[..SIZE]);
                }
                get_destination(warp, block, space, &address, lane, size).copy_from_slice(buffer.as_flattened());
                continue;
            }
            let source = get_source(warp, block, space, &address, lane, size).as_chunks().0;
            buffer.iter_mut().zip(source).for_each(|(bytes, source)| *bytes = *source);
            for (bytes, &register) in buffer.iter().zip(&elements) {
                let mut word = [0; 8];
                word[..SIZE].copy_from_slice(bytes);
                warp.registers[register][lane] = (i64::from_le_bytes(word) << sign_shift >> sign_shift) as u64;
            }
        }
    })
}

#[inline(always)]
fn get_source<'a>(
    warp: &'a mut Warp,
    block: &'a mut Block,
    space: StateSpace,
    address: &[Register],
    lane: usize,
    size: usize,
) -> &'a [u8] {
    match space {
        StateSpace::Parameter(index) => {
            &block.arguments[index][get_address(warp, &address[1..], lane, size) as usize..][..size]
        }
        StateSpace::Shared => {
            let start = get_shared_address(warp, address, lane, size);
            block.shared_memory.read(start..start + size, warp.get_access(Some(lane)), &warp.clock)
        }
        StateSpace::Global | StateSpace::Local => get_destination(warp, block, space, address, lane, size),
    }
}

#[inline(always)]
fn get_destination<'a>(
    warp: &'a mut Warp,
    block: &'a mut Block,
    space: StateSpace,
    address: &[Register],
    lane: usize,
    size: usize,
) -> &'a mut [u8] {
    let address = get_address(warp, address, lane, size);
    match space {
        StateSpace::Global => {
            assert!(!warp.overlaps_previous_grid, "global memory is accessed before griddepcontrol.wait");
            block.global_memory.get_bytes(address, size)
        }
        StateSpace::Shared => {
            let start = address as u32 as usize;
            block.shared_memory.write(start..start + size, warp.get_access(Some(lane)), &warp.clock)
        }
        StateSpace::Local => &mut warp.local_memory[lane][address as usize..][..size],
        StateSpace::Parameter(_) => panic!("kernel parameters are read-only"),
    }
}

/// The bytes move at once, and the race detector keeps them unavailable until the copy has been waited for.
fn compile_copy(modifiers: &[&str], operands: Operands) -> Option<Operation> {
    if modifiers == ["wait_all"] {
        return create_operation(|warp, block, mask| {
            for (lane, range) in std::mem::take(&mut warp.pending_copies) {
                assert!(mask >> lane & 1 == 1, "unsupported cp.async.wait_all in a divergent path");
                block.shared_memory.complete_write(&range, warp.get_access(Some(lane)));
            }
        });
    }
    let is_bulk = match modifiers {
        ["cg", "shared", "global"] => false,
        ["bulk", "shared::cluster", "global", "mbarrier::complete_tx::bytes"] => true,
        _ => return None,
    };
    create_operation(move |warp, block, mask| {
        assert!(!warp.overlaps_previous_grid, "global memory is accessed before griddepcontrol.wait");
        for lane in iterate_lanes(mask) {
            let get_size = |operand: usize| warp.registers[operands[operand][0]][lane] as u32 as usize;
            let start = get_shared_address(warp, &operands[0], lane, 16);
            let range = start..start + get_size(2);
            assert!(range.len().is_multiple_of(16), "copy size {} is not a multiple of 16", range.len());
            let access = warp.get_access(Some(lane));
            let destination = block.shared_memory.write(range.clone(), access, &warp.clock);
            let source_size = if is_bulk { range.len() } else { get_size(3) };
            destination.fill(0);
            if source_size > 0 {
                let source = block.global_memory.get_bytes(get_address(warp, &operands[1], lane, 16), source_size);
                destination[..source_size].copy_from_slice(source);
            }
            if is_bulk {
                let completion = block.get_memory_barrier(warp, &operands[3], lane).complete_transaction(range.len());
                block.shared_memory.complete_write(&range, completion);
            } else {
                block.shared_memory.complete_write(&range, access.into_pending());
                warp.pending_copies.push((lane, range));
            }
        }
    })
}
