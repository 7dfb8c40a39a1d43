//! A warp's state, and the execution of its divergent paths.

use std::collections::VecDeque;
use std::ops::Range;

use crate::block::Block;
use crate::compiler::{Control, Kernel};
use crate::shared_memory::{Access, Clock};

pub const WARP_SIZE: usize = 32;

pub type Register = usize;
/// One bit for each lane.
pub type Mask = u32;
pub type Lanes = [u64; WARP_SIZE];

pub fn iterate_lanes(mask: Mask) -> impl Iterator<Item = usize> {
    (0..WARP_SIZE).filter(move |lane| mask >> lane & 1 == 1)
}

#[derive(Default)]
pub struct Warp {
    pub index: usize,
    pub registers: Vec<Lanes>,
    /// For each lane.
    pub local_memory: Vec<Vec<u8>>,
    /// The program counter and the lanes of each divergent path, in program order.
    pub paths: Vec<(usize, Mask)>,
    pub clock: Clock,
    /// The barrier generation that `bar.sync` is waiting to end.
    pub barrier_generation: Option<u32>,
    /// The lane and the destination of each `cp.async` in flight.
    pub pending_copies: Vec<(usize, Range<usize>)>,
    /// The shared memory that `wgmma` is reading, by commit group. The last group is uncommitted.
    pub pending_reads: VecDeque<Vec<Range<usize>>>,
    /// In a programmatic dependent launch, true until `griddepcontrol.wait`.
    pub overlaps_previous_grid: bool,
}

impl Warp {
    #[inline(always)]
    pub fn write_register(&mut self, register: Register, mask: Mask, values: Lanes) {
        if mask == Mask::MAX {
            self.registers[register] = values;
        } else {
            iterate_lanes(mask).for_each(|lane| self.registers[register][lane] = values[lane]);
        }
    }

    /// An access in the current epoch, by one lane or by the whole warp.
    pub fn get_access(&self, lane: Option<usize>) -> Access {
        Access { agent: self.index as u8, lane: lane.map(|lane| lane as u8), epoch: self.clock.0[self.index] + 1 }
    }

    pub fn end_epoch(&mut self) {
        self.clock.0[self.index] += 1;
    }

    /// Runs until every path is blocked or has exited. Returns whether any instruction completed.
    ///
    /// The path with the lowest program counter runs first, so that paths reconverge.
    pub fn run(&mut self, kernel: &Kernel, block: &mut Block) -> bool {
        let mut has_progressed = false;
        let mut path = 0;
        while let Some(&(counter, lanes)) = self.paths.get(path) {
            let instruction = &kernel.instructions[counter];
            block.program_counter = counter;
            let active = instruction.guard.map_or(lanes, |(register, expected)| {
                let values = &self.registers[register];
                let set = (0..WARP_SIZE).fold(0, |mask, lane| mask | (values[lane] as Mask & 1) << lane);
                lanes & if expected { set } else { !set }
            });
            let control = match active {
                0 => Control::Continue,
                _ if instruction.is_collective && self.paths.len() > 1 => Control::Blocked,
                _ => (instruction.operation)(self, block, active),
            };
            match control {
                Control::Blocked => {
                    path += 1;
                    continue;
                }
                Control::Continue if self.paths.len() == 1 => self.paths[0].0 += 1,
                Control::Continue => self.replace_path(path, [(counter + 1, lanes), (0, 0)]),
                Control::Exit => self.replace_path(path, [(counter + 1, lanes & !active), (0, 0)]),
                Control::Branch(label) => {
                    self.replace_path(path, [(counter + 1, lanes & !active), (kernel.labels[label], active)]);
                }
            }
            has_progressed = true;
            path = 0;
        }
        has_progressed
    }

    fn replace_path(&mut self, path: usize, successors: [(usize, Mask); 2]) {
        self.paths.remove(path);
        for (counter, lanes) in successors.into_iter().filter(|&(_, lanes)| lanes != 0) {
            match self.paths.binary_search_by_key(&counter, |path| path.0) {
                Ok(index) => self.paths[index].1 |= lanes,
                Err(index) => self.paths.insert(index, (counter, lanes)),
            }
        }
    }
}
