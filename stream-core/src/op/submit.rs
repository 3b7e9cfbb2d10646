//! Submitting an operation: validate it, keep alive what it needs, issue it, and report it.

use smallvec::SmallVec;

use super::{Entry, GraphLaunch, Kind, Op, Retained};
use crate::backend::SimulatedWork;
use crate::base::{Arc, log_failure};
use crate::memory::{Allocation, Backing, Block, Pinned, Reservation, Use};
use crate::observe::{Access, Action};
use crate::queue::Kept;
use crate::{Error, ErrorKind, Result};

impl Entry<'_> {
    /// Queues `op` on the stream, or adds it to the stream's capture.
    pub(crate) fn submit(&self, op: &mut Op<'_>) -> Result<()> {
        self.validate(op)?;
        if matches!(&op.kind, Kind::Kernel(launch) if launch.is_empty()) {
            return Ok(());
        }
        // Both guards settle their accounts when dropped, as a closure may queue work and then fail
        // or panic.
        match self.member() {
            Some(member) => {
                member.retain(self, op)?;
                let _step = member.step(op.name, op.uses);
                // SAFETY: the graph keeps all that the operation needs.
                unsafe { self.issue_and_report(op) }
            }
            None => {
                let mut none = Kept::default();
                let kept = op.kept.take().unwrap_or(&mut none);
                let mut queued =
                    Queued { entry: self, reservations: Vec::new(), kept, unsettled: false };
                queued.track(op)?;
                // SAFETY: `queued` keeps all that the operation needs until the device is done.
                unsafe { self.issue_and_report(op) }.and(queued.settle())
            }
        }
    }

    #[inline(always)]
    fn validate(&self, op: &Op<'_>) -> Result<()> {
        let (call, context) = (self.call.op, self.context());
        let is_staged = |used: &Use<'_>| matches!(used.region.backing, Backing::Staging(_));
        let any_device = matches!(op.kind, Kind::Copy) && !op.uses.iter().any(is_staged);
        for used in op.uses {
            used.region.check_reachable(call, context, any_device)?;
        }
        match (&op.kind, op.uses) {
            (Kind::Kernel(launch), uses) => {
                for used in uses {
                    if let Backing::Foreign { located: false, uncapturable: Some(cure) } =
                        used.region.backing
                    {
                        let message =
                            "an argument's owner could not give its address during a capture";
                        return Err(Error::new(ErrorKind::Capture, call, message).with_help(*cure));
                    }
                }
                launch.validate(context)
            }
            (Kind::Copy, [from, to]) => {
                let (from, to) = (&from.region, &to.region);
                if from.addresses.start.abs_diff(to.addresses.start) >= to.bytes() as u64 {
                    return Ok(());
                }
                let (from, to) = (from.describe("source"), to.describe("destination"));
                Err(Error::invalid(call, format!("the {from} and the {to} overlap"))
                    .with_help("copy through a temporary buffer"))
            }
            (Kind::GraphLaunch(_), _) => self.check_uncaptured("a launch"),
            _ => Ok(()),
        }
    }

    /// # Safety
    ///
    /// As for [`issue`](Self::issue).
    #[inline(always)]
    unsafe fn issue_and_report(&self, op: &mut Op<'_>) -> Result<()> {
        let observed = self.runtime.hub.is_active();
        if observed {
            self.emit(Action::Submitting { stream: self.id() });
        }
        // SAFETY: the caller's duty is the same.
        unsafe { self.issue(op) }?;
        if observed {
            self.report(op);
        }
        Ok(())
    }

    #[cold]
    fn report(&self, op: &Op<'_>) {
        let accesses: SmallVec<[Access; 4]> =
            op.uses.iter().filter_map(|used| used.region.access(used.write)).collect();
        self.emit(match &op.kind {
            Kind::GraphLaunch(launch) => {
                Action::Launch { stream: self.id(), graph: launch.retained.id }
            }
            _ => Action::Work { stream: self.id(), name: op.name, accesses: &accesses },
        });
    }

    /// Gives the operation to the driver.
    ///
    /// # Safety
    ///
    /// It is valid. For as long as it can run, its memory, code and values stay alive, and the host
    /// is barred from its pinned memory.
    unsafe fn issue(&self, op: &mut Op<'_>) -> Result<()> {
        let stream = &self.handle;
        let extent =
            |index: usize| (op.uses[index].region.addresses.start, op.uses[index].region.bytes());
        // SAFETY: each call reaches only what the caller keeps alive. A kernel's `Launch` and a
        // `GraphLaunch` were vouched for when they were made, and copies and fills stay within
        // their uses, as the assertions show.
        unsafe {
            match &mut op.kind {
                Kind::Kernel(_) | Kind::Closure(_) if stream.context.driver.runs_twins => {
                    let module = if let Kind::Kernel(launch) = &op.kind {
                        launch.code().module.raw
                    } else {
                        None
                    };
                    let (duration, body) = (op.simulation.duration, op.simulation.twin.take());
                    stream.simulate(SimulatedWork { name: op.name, duration, body, module })
                }
                Kind::Kernel(launch) => stream.launch_kernel(&launch.raw()),
                Kind::Closure(closure) => closure.as_mut().map_or(Ok(()), |closure| closure(self)),
                Kind::Host(callback) => stream.launch_host(callback.host_fn()),
                Kind::GraphLaunch(launch) => {
                    stream.launch_graph(launch.exec).map(|()| launch.retained.note_locals_set_up())
                }
                Kind::Copy | Kind::Fill(_) | Kind::Repeat if extent(op.uses.len() - 1).1 == 0 => {
                    Ok(())
                }
                Kind::Copy => {
                    let ((from, bytes), (to, room)) = (extent(0), extent(1));
                    assert!(bytes == room);
                    stream.copy(from, to, bytes)
                }
                Kind::Fill(value) => {
                    // The driver writes 1, 2 or 4 bytes at a time, so a wider value takes one
                    // strided fill for each part.
                    let (address, bytes) = extent(0);
                    let unit = Op::fill_unit(address, value);
                    // A graph's shape must not depend on the value, or it could not be updated.
                    let repeats = self.member().is_none()
                        && value.chunks(unit).all(|part| part == &value[..unit]);
                    let value = if repeats { &value[..unit] } else { value };
                    let mut parts = (address..).step_by(unit).zip(value.chunks(unit));
                    parts.try_for_each(|(start, part)| {
                        stream.fill(start, part, value.len(), bytes / value.len())
                    })
                }
                Kind::Repeat => {
                    // Each copy doubles what is filled so far.
                    let ((from, mut filled), (to, bytes)) = (extent(0), extent(1));
                    assert!((1..=bytes).contains(&filled));
                    stream.copy(from, to, filled)?;
                    while filled < bytes {
                        let more = filled.min(bytes - filled);
                        stream.copy(to, to + filled as u64, more)?;
                        filled += more;
                    }
                    Ok(())
                }
            }
        }
    }

    /// Allocates memory in the stream's order, or as a temporary of its capture.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Arc<Allocation>> {
        match self.member() {
            Some(member) => member.allocate(self, bytes),
            // SAFETY: the stream is in no capture.
            None => Ok(Allocation::new(
                unsafe { Block::on_stream(self, bytes) }?,
                bytes,
                None,
                self.call.location,
            )),
        }
    }
}

impl Op<'_> {
    /// The widest part, of 1, 2 or 4 bytes, in which `value` can be written at `address`.
    pub(crate) fn fill_unit(address: u64, value: &[u8]) -> usize {
        1 << (address | value.len() as u64 | 4).trailing_zeros()
    }
}

/// Keeps alive what an operation outside a capture needs, until the device is done with it.
struct Queued<'a> {
    entry: &'a Entry<'a>,
    reservations: Vec<Reservation>,
    kept: &'a mut Kept,
    /// The driver may have been given work that is not yet accounted for.
    unsettled: bool,
}

impl Queued<'_> {
    /// Notes the stream as a user of all that the operation needs.
    #[inline(always)]
    fn track(&mut self, op: &Op<'_>) -> Result<()> {
        let entry = self.entry;
        for used in op.uses {
            let tracked = match &used.region.backing {
                Backing::Device(allocation) => allocation
                    .check_usable_outside_its_capture(entry.call.op)
                    .and_then(|()| allocation.block.track(entry)),
                Backing::Pinned(pinned) => self.reserve(pinned, used.write),
                Backing::Staging(block) => {
                    self.kept.push(Box::new(block.clone()));
                    Ok(())
                }
                Backing::Foreign { .. } => Ok(()),
            };
            tracked.map_err(|error| used.region.blame(error))?;
        }
        match &op.kind {
            Kind::Kernel(launch) => launch.code().module.users.add(entry),
            Kind::Host(callback) => self.kept.push(callback.keep_alive()),
            Kind::GraphLaunch(GraphLaunch { exec, retained }) => {
                self.track_graph(retained)?;
                exec.users.add(entry);
            }
            _ => {}
        }
        self.unsettled = true;
        Ok(())
    }

    fn track_graph(&mut self, graph: &Retained) -> Result<()> {
        let entry = self.entry;
        graph.blocks().try_for_each(|block| block.track(entry))?;
        graph.pinned.iter().try_for_each(|(pinned, write)| self.reserve(pinned, *write))?;
        graph.code.iter().for_each(|code| code.module.users.add(entry));
        graph.callbacks.iter().for_each(|callback| callback.report_to(entry));
        graph.users.add(entry);
        Ok(())
    }

    fn reserve(&mut self, pinned: &Arc<Pinned>, write: bool) -> Result<()> {
        self.reservations.push(pinned.reserve(self.entry.call.op, self.entry, write)?);
        Ok(())
    }

    /// Accounts for the work, which the driver now has.
    #[inline(always)]
    fn settle(&mut self) -> Result<()> {
        self.unsettled = false;
        self.entry.note_work();
        let fenced = if self.entry.handle.is_owned() && self.reservations.is_empty() {
            Ok(())
        } else {
            self.fence()
        };
        if !self.kept.is_empty() {
            self.entry.runtime.retire_kept(self.entry, self.kept);
        }
        fenced
    }

    /// Records the fence that pinned memory needs, or that could not be recorded later.
    fn fence(&mut self) -> Result<()> {
        let (entry, reservations) = (self.entry, &mut self.reservations);
        let recorded = if reservations.is_empty() {
            entry.record_fence().map(drop)
        } else {
            let end = entry.record_checkpoint(entry.call.location);
            end.map(|end| reservations.drain(..).for_each(|reservation| reservation.queued(&end)))
        };
        if recorded.is_err() && !entry.wait_instead_of_fence() {
            reservations.drain(..).for_each(Reservation::abandon);
        }
        recorded
    }
}

impl Drop for Queued<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.unsettled {
            log_failure(self.settle());
        }
    }
}
