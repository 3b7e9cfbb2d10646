//! Enters and leaves functions, the kernel among them.

use super::Executor;
use crate::run::address::function_at;
use crate::run::code::{Action, Call, Callee, Code, Control, Input, Passed, SharedVariable};
use crate::run::outcome::{Fault, Faulting, ProblemKind};
use crate::run::registers::{LANES, Mask, lanes_of};
use crate::run::special::Position;
use crate::run::warp::{Frame, FrameId, PathState, Place};
use crate::syntax::FunctionId;

/// The least that a call takes of the stack, so that the stack's limit bounds any recursion.
const MIN_CALL_BYTES: u64 = 64;

impl<'a> Executor<'_, 'a> {
    pub(super) fn call(&mut self, call: &Call, lanes: Mask, place: Place) -> Faulting<()> {
        self.check_deadline()?;
        let slot = match call.callee {
            Callee::Direct(function) => return self.call_function(call, function, lanes, place),
            Callee::Indirect(slot) => slot,
        };
        let mut left = lanes;
        while left != 0 {
            let registers = &self.warp.frames[place.frame].registers;
            let pointer = |lane| registers.lane(slot, 2, lane) as u64;
            let address = pointer(left.trailing_zeros() as usize);
            let same = lanes_of(left).filter(|&lane| pointer(lane) == address);
            self.lanes = same.map(|lane| 1 << lane).sum();
            left &= !self.lanes;
            let count = self.machine.program.module().functions.len();
            let Some(function) = function_at(address).filter(|function| function.0 < count) else {
                let text = format!("it calls {address:#x}, which is no function of its module");
                return Err(Fault::new(ProblemKind::InvalidOperand, text));
            };
            self.call_function(call, function, self.lanes, place)?;
        }
        Ok(())
    }

    fn call_function(
        &mut self,
        call: &Call,
        id: FunctionId,
        lanes: Mask,
        place: Place,
    ) -> Faulting<()> {
        let program = self.machine.program;
        let function = &program.module()[id];
        let name = &function.name;
        if function.is_kernel
            || function.parameters.len() != call.arguments.len()
            || function.results.len() < call.results.len()
        {
            let text = format!("it calls `{name}`, which is not a function of that signature");
            return Err(Fault::new(ProblemKind::InvalidOperand, text));
        }
        if function.is_system_call() {
            self.system_call(name, call, lanes, place.frame)?;
            self.warp.add_path(lanes, place.next(), PathState::Ready);
            return Ok(());
        }
        let code = program.code(id)?;
        let callee = self.enter(code, lanes, Some(place))?;
        for (from, to) in call.arguments.iter().zip(&code.parameters) {
            self.pass((place.frame, from), (callee, to), lanes)?;
        }
        Ok(())
    }

    /// Starts lanes at the top of a function, and returns its frame.
    pub(super) fn enter(
        &mut self,
        code: &'a Code,
        lanes: Mask,
        caller: Option<Place>,
    ) -> Faulting<FrameId> {
        let id = self.frame_for(code, caller)?;
        let frame = &mut self.warp.frames[id];
        frame.lanes |= lanes;
        let least = if caller.is_some() { MIN_CALL_BYTES } else { 0 };
        // The padding comes first, so that an overrun of the last variable leaves the stack.
        let bytes = code.layout.stack_bytes;
        let limit = self.machine.launch.limits.stack_bytes;
        if caller.is_some() || bytes > 0 {
            let (stacks, budget) = (&mut self.warp.stacks, &mut self.machine.budget);
            let align = code.layout.stack_align.max(16);
            for lane in lanes_of(lanes) {
                frame.outer_tops[lane] = stacks.tops[lane];
                stacks.push(lane, least.saturating_sub(bytes), 1, limit, budget)?;
                frame.bases[lane] = stacks.push(lane, bytes, align, limit, budget)?;
            }
        }
        self.fill_inputs(id)?;
        self.warp.add_path(lanes, Place { frame: id, step: 0 }, PathState::Ready);
        Ok(id)
    }

    /// The frame that other lanes are in from the same call, or else a new one.
    fn frame_for(&mut self, code: &'a Code, caller: Option<Place>) -> Faulting<FrameId> {
        let frames = &mut self.warp.frames;
        let mut depth = 0;
        if let Some(place) = caller {
            depth = frames[place.frame].depth + 1;
            for &id in &frames[place.frame].callees {
                if frames[id].caller == caller && frames[id].code.function == code.function {
                    return Ok(id);
                }
            }
        }
        let frame = Frame {
            code,
            registers: self.machine.take_registers(code)?,
            lanes: 0,
            caller,
            callees: Vec::new(),
            depth,
            bases: [0; LANES],
            outer_tops: [0; LANES],
        };
        let id = self.warp.unused_frames.pop().unwrap_or(frames.len());
        match frames.get_mut(id) {
            Some(unused) => *unused = frame,
            None => {
                self.machine.budget.spend(size_of::<Frame<'_>>())?;
                frames.push(frame);
            }
        }
        if let Some(place) = caller {
            frames[place.frame].callees.push(id);
        }
        Ok(id)
    }

    fn fill_inputs(&mut self, id: FrameId) -> Faulting<()> {
        let Frame { code, registers, bases, .. } = &mut self.warp.frames[id];
        let (launch, module) = (self.machine.launch, self.machine.program.module());
        let (block, warp, workspace) = (self.block.index, self.warp.index, self.machine.workspace);
        let position = Position { launch, block, warp, workspace };
        // The second row of a value of 32 bits is never written, so it stays zero.
        for &(slot, input) in &code.layout.inputs {
            match input {
                Input::Special(special) => *registers.row_mut(slot) = special.values(&position),
                Input::Frame => *registers.row_mut(slot) = *bases,
                Input::Global(id) => {
                    let address = launch.variables.get(id.0).copied().unwrap_or_default();
                    registers.fill(slot, 2, address.into());
                }
                Input::Shared(key) => {
                    let variable = match key {
                        SharedVariable::InModule(id) => &module[id],
                        SharedVariable::InBody { index, .. } => &code.variables[index],
                    };
                    let address = self.machine.shared_layout.address_of(key, variable)?;
                    registers.fill(slot, 1, address.into());
                }
            }
        }
        Ok(())
    }

    pub(super) fn return_from(&mut self, id: FrameId, lanes: Mask) -> Faulting<()> {
        let Frame { code, caller, outer_tops, .. } = self.warp.frames[id];
        let Some(place) = caller else { return self.exit(id, lanes) };
        if let Action::Control(control) = &self.warp.step_at(place).action
            && let Control::Call(call) = &**control
        {
            for (from, to) in code.results.iter().zip(&call.results) {
                self.pass((id, from), (place.frame, to), lanes)?;
            }
        }
        for lane in lanes_of(lanes) {
            self.warp.stacks.tops[lane] = outer_tops[lane];
        }
        self.leave(id, lanes);
        self.warp.add_path(lanes, place.next(), PathState::Ready);
        Ok(())
    }

    /// Takes lanes out of a frame, and frees it if they were its last.
    fn leave(&mut self, id: FrameId, lanes: Mask) {
        let frame = &mut self.warp.frames[id];
        frame.lanes &= !lanes;
        if frame.lanes != 0 {
            return;
        }
        self.machine.give_back(frame.code, std::mem::take(&mut frame.registers));
        self.warp.unused_frames.push(id);
        if let Some(place) = frame.caller {
            self.warp.frames[place.frame].callees.retain(|&callee| callee != id);
        }
    }

    /// Ends the threads of some lanes, which are in this frame.
    pub(super) fn exit(&mut self, innermost: FrameId, lanes: Mask) -> Faulting<()> {
        self.complete_copies(lanes, None)?;
        let mut next = Some(innermost);
        while let Some(id) = next {
            next = self.warp.frames[id].caller.map(|place| place.frame);
            self.leave(id, lanes);
        }
        self.cluster.retire(lanes.count_ones(), (lanes & self.arrived_in_cluster()).count_ones());
        self.warp.live &= !lanes;
        if self.warp.live == 0 {
            self.block.retire(self.warp.index);
            let limit = self.machine.launch.limits.instructions;
            self.machine.deadline = self.machine.outcome.instructions.saturating_add(limit);
        }
        Ok(())
    }

    /// Copies an argument or a result from one frame to another.
    fn pass(
        &mut self,
        (from_frame, from): (FrameId, &Passed),
        (to_frame, to): (FrameId, &Passed),
        lanes: Mask,
    ) -> Faulting<()> {
        let mut bytes = Vec::new();
        for lane in lanes_of(lanes) {
            self.get_passed(from_frame, from, lane, &mut bytes)?;
            self.set_passed(to_frame, to, lane, &bytes)?;
        }
        Ok(())
    }

    /// Replaces `bytes` with one lane's value of an argument or a result.
    pub(super) fn get_passed(
        &mut self,
        frame: FrameId,
        passed: &Passed,
        lane: usize,
        bytes: &mut Vec<u8>,
    ) -> Faulting<()> {
        bytes.clear();
        match *passed {
            Passed::OnStack { offset, bytes: len } => {
                bytes.extend_from_slice(self.frame_bytes(frame, lane, offset, len)?);
            }
            Passed::InRegisters(ref slots) => {
                let registers = &self.warp.frames[frame].registers;
                for &slot in slots {
                    bytes.extend(registers.row(slot)[lane].to_le_bytes());
                }
            }
        }
        Ok(())
    }

    /// Sets one lane's value of an argument or a result, as far as `bytes` reach.
    pub(super) fn set_passed(
        &mut self,
        frame: FrameId,
        passed: &Passed,
        lane: usize,
        bytes: &[u8],
    ) -> Faulting<()> {
        match *passed {
            Passed::OnStack { offset, bytes: len } => {
                let len = bytes.len().min(len as usize);
                self.frame_bytes(frame, lane, offset, len as u64)?.copy_from_slice(&bytes[..len]);
            }
            Passed::InRegisters(ref slots) => {
                let registers = &mut self.warp.frames[frame].registers;
                for (&slot, chunk) in slots.iter().zip(bytes.chunks(4)) {
                    let mut word = [0; 4];
                    word[..chunk.len()].copy_from_slice(chunk);
                    registers.row_mut(slot)[lane] = u32::from_le_bytes(word);
                }
            }
        }
        Ok(())
    }

    fn frame_bytes(
        &mut self,
        frame: FrameId,
        lane: usize,
        offset: u64,
        len: u64,
    ) -> Faulting<&mut [u8]> {
        let address = self.warp.frames[frame].bases[lane] + offset as u32;
        self.warp.stacks.get(lane, address, len as usize).ok_or_else(|| {
            let text = "a parameter of a call is no longer on the stack";
            Fault::new(ProblemKind::OutOfBounds, text).in_lane(lane)
        })
    }
}
