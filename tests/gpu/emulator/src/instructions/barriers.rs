//! Hardware barriers and mbarriers. Each passes the vector clocks of the warps that arrive to the warps that wait.

use super::{Operands, create_operation, get_shared_address};
use crate::block::Block;
use crate::compiler::{Control, Operation};
use crate::shared_memory::{Access, Clock, MAX_WARPS};
use crate::warp::{Register, WARP_SIZE, Warp, iterate_lanes};

const MBARRIER_SIZE: usize = 8;

/// The state that both kinds of barrier have.
#[derive(Default)]
pub struct Barrier {
    arrival_count: usize,
    completed_phases: u32,
    arrived: Clock,
    /// `arrived` at the end of the last completed phase.
    released: Clock,
}

impl Barrier {
    fn arrive(&mut self, count: usize, clock: &Clock) {
        self.arrival_count += count;
        self.arrived.join(clock);
    }

    fn complete_phase(&mut self) {
        self.arrival_count = 0;
        self.completed_phases += 1;
        self.released = self.arrived;
    }
}

pub struct MemoryBarrier {
    address: usize,
    agent: usize,
    expected_arrivals: usize,
    pending_bytes: isize,
    state: Barrier,
}

impl MemoryBarrier {
    /// Returns the access that a waiter on the current phase will be ordered after.
    pub fn complete_transaction(&mut self, size: usize) -> Access {
        let epoch = self.state.completed_phases + 1;
        self.state.arrived.0[self.agent] = epoch;
        self.pending_bytes -= size as isize;
        self.update_phase();
        Access { agent: self.agent as u8, lane: None, epoch }
    }

    fn update_phase(&mut self) {
        if self.state.arrival_count == self.expected_arrivals && self.pending_bytes == 0 {
            self.state.complete_phase();
        }
    }
}

impl Block<'_> {
    pub fn get_memory_barrier(&mut self, warp: &Warp, operand: &[Register], lane: usize) -> &mut MemoryBarrier {
        let address = get_shared_address(warp, operand, lane, MBARRIER_SIZE);
        // A use must be ordered after the initialisation.
        self.shared_memory.read(address..address + MBARRIER_SIZE, warp.get_access(Some(lane)), &warp.clock);
        let barrier = self.memory_barriers.iter_mut().find(|barrier| barrier.address == address);
        barrier.unwrap_or_else(|| panic!("the mbarrier at shared address {address} is not initialised"))
    }
}

pub fn compile(opcode: &[&str], operands: Operands) -> Option<Operation> {
    match opcode {
        ["bar", "warp", "sync"] => create_operation(|warp, _, _| warp.end_epoch()),
        ["bar", mode @ ("sync" | "arrive")] => Some(compile_barrier(*mode == "sync", operands.concat())),
        ["mbarrier", "init", ..] => create_operation(move |warp, block, mask| {
            for lane in iterate_lanes(mask) {
                let address = get_shared_address(warp, &operands[0], lane, MBARRIER_SIZE);
                block.shared_memory.write(address..address + MBARRIER_SIZE, warp.get_access(Some(lane)), &warp.clock);
                block.memory_barriers.push(MemoryBarrier {
                    address,
                    agent: MAX_WARPS + block.memory_barriers.len(),
                    expected_arrivals: warp.registers[operands[1][0]][lane] as usize,
                    pending_bytes: 0,
                    state: Barrier::default(),
                });
            }
        }),
        ["mbarrier", "arrive", "shared::cta", _] => create_operation(move |warp, block, mask| {
            for lane in iterate_lanes(mask) {
                let barrier = block.get_memory_barrier(warp, &operands[1], lane);
                barrier.state.arrive(1, &warp.clock);
                barrier.update_phase();
            }
        }),
        ["mbarrier", "expect_tx", ..] => create_operation(move |warp, block, mask| {
            for lane in iterate_lanes(mask) {
                let size = warp.registers[operands[1][0]][lane] as u32;
                block.get_memory_barrier(warp, &operands[0], lane).pending_bytes += size as isize;
            }
        }),
        // It blocks until it can return true, which turns an endless loop into a detectable deadlock.
        ["mbarrier", "try_wait", "parity", ..] => Some(Box::new(move |warp, block, mask| {
            for lane in iterate_lanes(mask) {
                let state = &block.get_memory_barrier(warp, &operands[1], lane).state;
                if state.completed_phases % 2 == warp.registers[operands[2][0]][lane] as u32 {
                    return Control::Blocked;
                }
                warp.clock.join(&state.released);
            }
            warp.write_register(operands[0][0], mask, [1; WARP_SIZE]);
            Control::Continue
        })),
        ["griddepcontrol", "wait"] => create_operation(|warp, _, _| warp.overlaps_previous_grid = false),
        ["griddepcontrol", "launch_dependents"] | ["fence", "proxy", ..] | ["setmaxnreg", ..] => {
            create_operation(|_, _, _| {})
        }
        _ => None,
    }
}

/// `registers` hold the barrier's index and, optionally, its thread count.
fn compile_barrier(waits: bool, registers: Vec<Register>) -> Operation {
    Box::new(move |warp, block, _| {
        let barrier = &mut block.barriers[warp.registers[registers[0]][0] as u32 as usize];
        if warp.barrier_generation.is_none() {
            warp.end_epoch();
            barrier.arrive(WARP_SIZE, &warp.clock);
            warp.barrier_generation = Some(barrier.completed_phases);
        }
        let thread_count = registers.get(1).map(|&count| warp.registers[count][0] as usize);
        if barrier.arrival_count == thread_count.unwrap_or(block.live_warp_count * WARP_SIZE) {
            barrier.complete_phase();
        }
        if waits {
            if warp.barrier_generation == Some(barrier.completed_phases) {
                return Control::Blocked;
            }
            warp.clock.join(&barrier.released);
        }
        warp.barrier_generation = None;
        Control::Continue
    })
}
