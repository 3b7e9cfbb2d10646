//! Random programs, as data: steps that change from one run to the next.

use fastrand::Rng;

/// How many values each lasting buffer holds, and the most that a temporary does.
pub(super) const LEN: usize = 48;
pub(super) const LANES: usize = 3;
pub(super) const KEYS: usize = 3;
/// The blocks in a kernel's clusters. With 1, it asks for no clusters.
pub(super) const CLUSTER_WIDTHS: [u32; 3] = [1, 2, 4];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Place {
    /// One of three buffers.
    Device(usize),
    /// Another library's memory.
    Adopted,
    Pinned,
    /// The output of the latest step that had one.
    Carried,
    /// One of two temporaries. Until the step allocates it, it stands for a device buffer.
    Temporary(usize),
}

/// A slice, which is moved and cut to fit its buffer.
#[derive(Clone, Copy, Debug)]
pub(super) struct View {
    pub(super) place: Place,
    pub(super) start: usize,
    pub(super) len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// A kernel that updates its target.
    Update,
    /// A kernel that overwrites its target.
    Overwrite,
    /// Two kernels, with a temporary between them.
    Relay,
    Copy,
    Fill,
    /// A fill with values so wide that it takes several of the driver's commands.
    WideFill,
    Upload,
    Closure,
    KeyedClosure,
}

/// Work that writes `to`, from `from` and `salt`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Op {
    pub(super) kind: Kind,
    pub(super) from: View,
    pub(super) to: View,
    pub(super) salt: u32,
    /// How many clusters its kernels have, and the index of their width.
    pub(super) blocks: u32,
    pub(super) cluster: usize,
    pub(super) threads: u32,
    pub(super) micros: u64,
    /// Whether its kernels come from the module that allows overlap.
    pub(super) overlap: bool,
    /// Its lane, if it is in a fork.
    pub(super) lane: usize,
    /// Whether its kernels read pinned memory without declaring it.
    pub(super) hides_read: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Lanes {
    Plain,
    Urgent,
    Partition,
}

#[derive(Clone, Debug)]
pub(super) enum Item {
    Op(Op),
    Fork(Lanes, Vec<Op>),
    /// Replaces a temporary with a new one as long as the operation's target, and writes that.
    Allocate(usize, Op),
    Free(usize),
    /// Passes the source to the target through a callback, which changes it on the way.
    Callback(Op),
    /// The same through work that declares nothing.
    Undeclared(Op),
    /// Work on another library's stream, which is borrowed, joined and dropped within the step.
    Borrowed(Op),
}

#[derive(Clone, Debug)]
pub(super) struct Step {
    pub(super) items: Vec<Item>,
    /// Whether it returns temporary 0, if it has one.
    pub(super) has_output: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Round {
    Run {
        key: usize,
        step: Step,
    },
    /// The same as `Run`, by building the graph and then replaying it.
    Prepare {
        key: usize,
        step: Step,
    },
    /// A step that fails after all its work, and so does nothing.
    Fail {
        key: usize,
        step: Step,
    },
    /// A step after whose work another library fills the adopted buffer, through the handle of the
    /// outer stream. Either that fails the step, or it keeps its place.
    Stray {
        key: usize,
        step: Step,
        value: u32,
    },
    Replay {
        key: usize,
    },
    /// Work on the stream between two steps.
    Eager(Op),
    /// The host changes the pinned buffer, once the launches that use it are done.
    WritePinned(u32),
    /// Later rounds use another stream.
    SwitchStream,
    Synchronize,
}

#[derive(Clone, Debug)]
pub(super) struct Program {
    pub(super) rounds: Vec<Round>,
    pub(super) capacity: usize,
    pub(super) eager_first: bool,
    pub(super) urgent: bool,
    /// Whether another library has the handles of the outer streams.
    pub(super) exposed: bool,
    /// Whether every output is held to the end, or only until the next.
    pub(super) holds_outputs: bool,
    /// How many fills come before each step that launches early.
    pub(super) lead: usize,
}

impl View {
    fn random(rng: &mut Rng) -> Self {
        let place = match rng.u8(..12) {
            0..5 => Place::Device(rng.usize(..3)),
            5 => Place::Adopted,
            6..8 => Place::Pinned,
            8 => Place::Carried,
            _ => Place::Temporary(rng.usize(..2)),
        };
        // Slices on a coarse grid often meet exactly, and the others miss that by one.
        let (start, len) = match rng.u8(..4) {
            0 => (0, LEN),
            1 => (8 * rng.usize(..6), 8 * rng.usize(1..3)),
            2 => (8 * rng.usize(..6), 9),
            _ => (rng.usize(..LEN), rng.usize(1..LEN / 2)),
        };
        Self { place, start, len }
    }
}

impl Op {
    fn random(rng: &mut Rng) -> Self {
        use Kind::*;
        let others = [
            Overwrite,
            Overwrite,
            Relay,
            Copy,
            Copy,
            Fill,
            WideFill,
            Upload,
            Closure,
            KeyedClosure,
        ];
        Self {
            kind: if rng.bool() { Update } else { others[rng.usize(..others.len())] },
            from: View::random(rng),
            to: View::random(rng),
            salt: rng.u32(..),
            blocks: rng.u32(1..4),
            cluster: if rng.bool() { 0 } else { rng.usize(..CLUSTER_WIDTHS.len()) },
            threads: 8 << rng.u32(..4),
            micros: if rng.u8(..3) == 0 { rng.u64(2..12) } else { 0 },
            overlap: rng.u8(..6) > 0,
            lane: rng.usize(..LANES),
            hides_read: false,
        }
    }

    /// Changes one thing, so that a comparison of two steps which overlooks that thing shows.
    fn change(&mut self, rng: &mut Rng) {
        let other = Self::random(rng);
        let view = if rng.bool() { &mut self.from } else { &mut self.to };
        match rng.u8(..17) {
            0 | 1 => view.start += 1,
            2 => view.start = other.to.start,
            3 => view.len = other.to.len,
            4 => view.place = other.to.place,
            5 => self.blocks = other.blocks,
            6 => self.threads = other.threads,
            7 => self.overlap = !self.overlap,
            8 => self.kind = other.kind,
            9 => self.lane = other.lane,
            10..13 => {
                self.from.len = self.from.len.div_ceil(2);
                self.to.len = self.to.len.div_ceil(2);
            }
            13 | 14 => self.cluster = other.cluster,
            _ => self.salt = other.salt,
        }
    }
}

impl Item {
    fn random(rng: &mut Rng) -> Self {
        let op = Op::random(rng);
        match rng.u8(..32) {
            0..4 => {
                let lanes = [Lanes::Plain, Lanes::Urgent, Lanes::Partition][rng.usize(..3)];
                Self::Fork(lanes, (0..rng.u8(1..6)).map(|_| Op::random(rng)).collect())
            }
            4..9 => Self::Allocate(rng.usize(..2), op),
            9 => Self::Free(rng.usize(..2)),
            10 => Self::Callback(op),
            11 => Self::Undeclared(op),
            12 => Self::Borrowed(op),
            _ => Self::Op(op),
        }
    }
}

impl Step {
    pub(super) fn random(rng: &mut Rng) -> Self {
        let items = (0..rng.u8(..14)).map(|_| Item::random(rng)).collect();
        Self { items, has_output: rng.bool() }
    }

    pub(super) fn ops(&mut self) -> impl Iterator<Item = &mut Op> {
        self.items.iter_mut().flat_map(|item| match item {
            Item::Op(op)
            | Item::Allocate(_, op)
            | Item::Callback(op)
            | Item::Undeclared(op)
            | Item::Borrowed(op) => std::slice::from_mut(op),
            Item::Fork(_, ops) => ops,
            Item::Free(_) => &mut [],
        })
    }

    /// Mostly changes a few arguments, and sometimes the shape or nothing.
    fn change(&mut self, rng: &mut Rng) {
        let len = self.items.len();
        match rng.u8(..12) {
            0 => self.items.insert(rng.usize(..=len), Item::random(rng)),
            1 if len > 0 => _ = self.items.remove(rng.usize(..len)),
            2 if len > 0 => self.items.swap(rng.usize(..len), rng.usize(..len)),
            3 => self.has_output = !self.has_output,
            4 => {}
            _ => {
                for op in self.ops() {
                    if rng.u8(..5) == 0 {
                        op.change(rng);
                    }
                }
            }
        }
    }
}

impl Program {
    pub(super) fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut steps: Vec<_> = (0..rng.usize(1..=KEYS)).map(|_| Step::random(rng)).collect();
        let eager_first = rng.u8(..8) == 0;
        let exposed = rng.u8(..3) == 0;
        let mut round = |_| {
            let key = rng.usize(..steps.len());
            match rng.u8(..18) {
                0 | 1 => Round::Replay { key },
                2 => Round::Eager(Op::random(rng)),
                3 => Round::WritePinned(rng.u32(..)),
                4 => Round::SwitchStream,
                5 => Round::Synchronize,
                way => {
                    steps[key].change(rng);
                    let step = steps[key].clone();
                    match way {
                        6 => Round::Prepare { key, step },
                        // An eager step's work cannot be taken back.
                        7 if !eager_first => Round::Fail { key, step },
                        8 | 9 if exposed && !eager_first => {
                            Round::Stray { key, step, value: rng.u32(..) }
                        }
                        _ => Round::Run { key, step },
                    }
                }
            }
        };
        let mut program = Self {
            rounds: (0..10).map(&mut round).collect(),
            capacity: if rng.u8(..6) == 0 { 1 } else { KEYS },
            eager_first,
            exposed,
            urgent: rng.u8(..4) == 0,
            holds_outputs: rng.bool(),
            lead: [12, 24][rng.usize(..2)] - rng.usize(1..8),
        };
        if rng.u8(..3) == 0 {
            program.add_replays(rng);
        }
        program
    }

    /// Replays each step a few times, so that its graph lasts into a trial of overlap.
    fn add_replays(&mut self, rng: &mut Rng) {
        for round in std::mem::take(&mut self.rounds) {
            let replays = match round {
                Round::Run { key, .. } => vec![Round::Replay { key }; rng.usize(2..8)],
                _ => Vec::new(),
            };
            self.rounds.push(round);
            self.rounds.extend(replays);
        }
    }

    /// Leaves one read undeclared, of pinned values that the operation before it wrote. `None` if
    /// the program has no such read that alone orders the two.
    pub(super) fn with_a_hidden_read(mut self) -> Option<Self> {
        // The host would not wait for that read.
        self.rounds.retain(|round| !matches!(round, Round::WritePinned(_)));
        self.rounds.retain(|round| !matches!(round, Round::Stray { .. }));
        (self.eager_first, self.exposed) = (false, false);
        let mut steps = self.rounds.iter_mut().filter_map(|round| match round {
            Round::Run { step, .. } => Some(step),
            _ => None,
        });
        let reader = steps.find_map(|step| {
            let index = step.items.windows(2).position(|pair| {
                let [Item::Op(writer), Item::Op(reader)] = pair else { return false };
                let (written, read) = (writer.to, reader.from);
                (writer.kind, reader.kind) == (Kind::Update, Kind::Update)
                    && (written.place, read.place) == (Place::Pinned, Place::Pinned)
                    && (written.start..LEN.min(written.start + written.len)).contains(&read.start)
                    && ![Place::Pinned, writer.from.place].contains(&reader.to.place)
            })?;
            Some(&mut step.items[index + 1])
        })?;
        if let Item::Op(reader) = reader {
            reader.hides_read = true;
        }
        Some(self)
    }
}
