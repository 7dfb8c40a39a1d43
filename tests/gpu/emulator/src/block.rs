//! Runs a grid, one block at a time, with the block's warps in round robin.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::compiler::Kernel;
use crate::global_memory::GlobalMemory;
use crate::instructions::{Barrier, MemoryBarrier};
use crate::shared_memory::SharedMemory;
use crate::warp::{Mask, WARP_SIZE, Warp};

pub struct Launch {
    pub grid_size: [u32; 3],
    pub block_size: [u32; 3],
    pub dynamic_shared_size: usize,
    /// The bytes of each parameter.
    pub arguments: Vec<Vec<u8>>,
    /// Whether it is a programmatic dependent launch.
    pub overlaps_previous_grid: bool,
}

pub struct Block<'a> {
    pub arguments: &'a [Vec<u8>],
    pub global_memory: &'a mut GlobalMemory,
    pub shared_memory: SharedMemory,
    pub barriers: [Barrier; 16],
    pub memory_barriers: Vec<MemoryBarrier>,
    pub live_warp_count: usize,
    /// Of the last instruction that started, for error messages.
    pub program_counter: usize,
}

fn get_coordinates(index: usize, [width, height, _]: [u32; 3]) -> [u32; 3] {
    let index = index as u32;
    [index % width, index / width % height, index / width / height]
}

pub fn run_grid(kernel: &Kernel, launch: &Launch, global_memory: &mut GlobalMemory) {
    let thread_count = launch.block_size.iter().product::<u32>() as usize;
    let create_warp = |index| Warp {
        index,
        registers: kernel.registers.iter().map(|&value| [value; WARP_SIZE]).collect(),
        local_memory: vec![vec![0xff; kernel.local_size]; WARP_SIZE],
        ..Warp::default()
    };
    let mut warps: Vec<Warp> = (0..thread_count.div_ceil(WARP_SIZE)).map(create_warp).collect();
    for block_index in 0..launch.grid_size.iter().product::<u32>() as usize {
        let block_coordinates = get_coordinates(block_index, launch.grid_size);
        for warp in &mut warps {
            reset_warp(warp, launch, block_coordinates, thread_count);
        }
        let mut block = Block {
            arguments: &launch.arguments,
            global_memory,
            shared_memory: SharedMemory::new(kernel.static_shared_size + launch.dynamic_shared_size, warps.len()),
            barriers: Default::default(),
            memory_barriers: Vec::new(),
            live_warp_count: warps.len(),
            program_counter: 0,
        };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| run_block(kernel, &mut block, &mut warps))) {
            let instruction = &kernel.instructions[block.program_counter].text;
            eprintln!("emulator: in kernel {}, block {block_coordinates:?}, at `{instruction:.100}`", kernel.name);
            resume_unwind(panic);
        }
    }
}

fn reset_warp(warp: &mut Warp, launch: &Launch, block_coordinates: [u32; 3], thread_count: usize) {
    let first_thread = warp.index * WARP_SIZE;
    let lane_count = WARP_SIZE.min(thread_count - first_thread);
    for lane in 0..lane_count {
        // In the order of `SPECIAL_REGISTERS`.
        let thread_coordinates = get_coordinates(first_thread + lane, launch.block_size);
        let special = [thread_coordinates, launch.block_size, block_coordinates, launch.grid_size];
        for (register, &value) in warp.registers.iter_mut().zip(special.as_flattened()) {
            register[lane] = value.into();
        }
    }
    warp.paths = vec![(0, Mask::MAX >> (WARP_SIZE - lane_count))];
    warp.clock = Default::default();
    warp.pending_copies.clear();
    warp.pending_reads = [Vec::new()].into();
    warp.overlaps_previous_grid = launch.overlaps_previous_grid;
}

fn run_block(kernel: &Kernel, block: &mut Block, warps: &mut [Warp]) {
    // An arrival at a barrier completes no instruction, so one idle round is not yet a deadlock.
    let mut idle_rounds = 0;
    while block.live_warp_count > 0 {
        idle_rounds += 1;
        for warp in warps.iter_mut().filter(|warp| !warp.paths.is_empty()) {
            if warp.run(kernel, block) {
                idle_rounds = 0;
            }
            block.live_warp_count -= usize::from(warp.paths.is_empty());
        }
        assert!(idle_rounds < 2, "deadlock: {} warps are blocked", block.live_warp_count);
    }
}
