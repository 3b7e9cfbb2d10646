//! The instructions that read and write memory.

use super::{FunctionScan, MemoryAccess};
use crate::effects::Access;
use crate::effects::graph::{Flow, NodeId, Origin, Rank, Role};
use crate::effects::scratch::{Anywhere, Place};
use crate::syntax::{Address, Base, Instruction, Operand, Space, Type};

/// The memory that an instruction reaches.
#[derive(Clone, Copy)]
enum Location {
    /// A known place in scratch memory.
    Exact(Place),
    /// Somewhere in this state space, or in any if it is `None`.
    In(Option<Space>),
}

impl<'a> FunctionScan<'_, 'a> {
    pub(super) fn memory(&mut self, instruction: &Instruction<'a>) {
        let space = match instruction.opcode {
            "ldmatrix" | "stmatrix" => Some(Space::Shared),
            _ => instruction.spaces().next(),
        };
        let size = instruction.types().last().map_or(1, Type::size);
        let has = |modifier| instruction.has(modifier);
        match (instruction.opcode, &instruction.operands[..]) {
            ("ld" | "ldu", [destination, address, ..]) | ("ldmatrix", [destination, address]) => {
                let from = self.locate(instruction, address, space, Access::READ);
                self.load(instruction, destination, from, size);
            }
            ("st", [address, source, ..]) if !has(".bulk") => {
                let to = self.locate(instruction, address, space, Access::WRITE);
                self.store(source, to, size);
            }
            ("atom", [destination, address, sources @ ..]) => {
                let at = self.locate(instruction, address, space, Access::BOTH);
                self.update(sources, at, size);
                self.load(instruction, destination, at, size);
            }
            ("red", [address, sources @ ..]) => {
                let at = self.locate(instruction, address, space, Access::BOTH);
                self.update(sources, at, size);
            }
            ("discard", [address, ..]) => {
                _ = self.locate(instruction, address, space, Access::WRITE)
            }
            ("wmma", _) if has(".mma") => self.arithmetic(instruction),
            ("wmma", [destination, address, ..]) if has(".load") => {
                let from = self.locate(instruction, address, space, Access::READ);
                self.load(instruction, destination, from, size);
            }
            ("wmma", [address, source, ..]) if has(".store") => {
                let to = self.locate(instruction, address, space, Access::WRITE);
                self.store(source, to, size);
            }
            ("stmatrix", [address, source]) => {
                let to = self.locate(instruction, address, space, Access::WRITE);
                self.store(source, to, size);
            }
            ("cp", _) if has(".prefetch") || has(".mbarrier") => {}
            ("cp", _) if has(".commit_group") || has(".wait_group") || has(".wait_all") => {}
            // A tensor map hides the address of its tensor.
            ("cp", [to, from, ..]) if !has(".tensor") => self.copy(instruction, to, from),
            _ => self.unknown_instruction(instruction, Access::BOTH),
        }
    }

    /// The value of what stands between a memory operand's brackets.
    pub(super) fn address(&mut self, Address { base, offset }: Address) -> NodeId {
        match base {
            Base::Register(register) => {
                let base = self.registers.read(&mut self.scan.graph, register);
                self.plus(base, offset)
            }
            Base::Symbol(symbol) => self.symbol(symbol, offset),
            Base::Zero => self.opaque(),
        }
    }

    /// Finds what an access reaches, and lists it if other launches can see that.
    fn locate(
        &mut self,
        instruction: &Instruction<'a>,
        address: &Operand<'a>,
        space: Option<Space>,
        access: Access,
    ) -> Location {
        let mut address = self.value(address);
        if matches!(instruction.opcode, "wmma" | "ldmatrix" | "stmatrix" | "cp") {
            // These access many bytes, whose places are not followed. A value that is made from the
            // address of an object lets that object escape.
            address = self.same(&[address]);
        } else if let Some(place) = self.scan.scratch.place(address) {
            return Location::Exact(place);
        }
        if may_be_global(space) {
            let is_atomic = matches!(instruction.opcode, "atom" | "red");
            let line = instruction.line;
            self.scan.accesses.push(MemoryAccess {
                address,
                role: Role::Base,
                access,
                is_atomic,
                line,
            });
        }
        Location::In(space)
    }

    /// The scratch memory that an access in `space` may reach.
    fn scratch_in(&self, space: Option<Space>) -> Vec<Anywhere> {
        let scratch = &self.scan.scratch;
        match space {
            None => vec![scratch.private, scratch.shared],
            Some(Space::Param | Space::Local) => vec![scratch.private],
            Some(Space::Shared) => vec![scratch.shared],
            Some(_) => Vec::new(),
        }
    }

    /// Loads each element of `destination`, whose elements have `size` bytes.
    fn load(
        &mut self,
        instruction: &Instruction<'a>,
        destination: &Operand<'a>,
        from: Location,
        size: u64,
    ) {
        for (index, element) in destination.elements().iter().enumerate() {
            let mut value = self.loaded(from.plus(index as u64 * size), size);
            let is_extended = match element {
                Operand::Register(register) => {
                    self.body.registers[register.0].size() == 8 && size < 8
                }
                _ => false,
            };
            if is_extended {
                value = self.computed(&[value]);
            }
            self.set(element, value, instruction.guard.is_some());
        }
    }

    fn loaded(&mut self, from: Location, size: u64) -> NodeId {
        let value = self.scan.graph.add_empty();
        let space = match from {
            Location::Exact(place) => {
                let cells = self.scan.scratch.cells(&mut self.scan.graph, place, size);
                return self.scan.graph.gather(value, &cells, Flow::Copy);
            }
            Location::In(space) => space,
        };
        for anywhere in self.scratch_in(space) {
            self.scan.graph.connect(anywhere.loaded, value, Flow::Same);
        }
        if may_be_global(space) {
            self.scan.graph[value].origin = Some(Origin::Opaque);
            self.scan.graph[value].rank = if size < 8 { Rank::Number } else { Rank::Unsure };
        }
        value
    }

    /// Stores each element of `source`, whose elements have `size` bytes.
    fn store(&mut self, source: &Operand<'a>, to: Location, size: u64) {
        for (index, element) in source.elements().iter().enumerate() {
            let value = self.value(element);
            self.store_value(value, to.plus(index as u64 * size), size);
        }
    }

    /// Combines memory with `sources`, as an atomic does. The memory keeps what it held too, as
    /// every store only adds to what a cell may hold.
    fn update(&mut self, sources: &[Operand<'a>], at: Location, size: u64) {
        for source in sources {
            self.store(source, at, size);
        }
    }

    fn store_value(&mut self, value: NodeId, to: Location, size: u64) {
        let targets = match to {
            Location::Exact(place) => self.scan.scratch.cells(&mut self.scan.graph, place, size),
            Location::In(space) => {
                let in_scratch = self.scratch_in(space).into_iter().map(|anywhere| anywhere.stored);
                in_scratch.chain(may_be_global(space).then_some(self.scan.gets_away)).collect()
            }
        };
        for target in targets {
            self.scan.graph.connect(value, target, Flow::Same);
        }
    }

    /// An asynchronous copy, whose modifiers name the space of `to` and then that of `from`.
    fn copy(&mut self, instruction: &Instruction<'a>, to: &Operand<'a>, from: &Operand<'a>) {
        let mut spaces = instruction.spaces();
        let access = if instruction.has(".reduce") { Access::BOTH } else { Access::WRITE };
        let to = self.locate(instruction, to, spaces.next(), access);
        let from = self.locate(instruction, from, spaces.next(), Access::READ);
        let value = self.loaded(from, Type::B64.size());
        self.store_value(value, to, Type::B64.size());
    }
}

impl Location {
    fn plus(self, bytes: u64) -> Self {
        match self {
            Self::Exact(place) => Self::Exact(place.plus(bytes.cast_signed())),
            Self::In(_) => self,
        }
    }
}

/// Whether an access in `space` may reach memory that outlasts the launch.
fn may_be_global(space: Option<Space>) -> bool {
    !matches!(space, Some(Space::Param | Space::Local | Space::Shared))
}
