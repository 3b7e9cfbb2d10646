//! Entering a stream for one operation.

use std::borrow::Cow;
use std::ops::Deref;

use super::Target;
use super::recording::Member;
use crate::backend::CaptureStatus;
use crate::base::{Arc, Call};
use crate::hub::Action;
use crate::op::{Kind, Op};
use crate::queue::{Flags, Locked, OpGuard};
use crate::{Error, ErrorKind, Result, StreamId};

/// An operation's stay in a stream. Meanwhile the stream enters and leaves no capture of ours.
pub(crate) struct Entry<'a> {
    pub(crate) call: Call,
    /// A borrowed member is valid only under `guard`, so it is lent for no longer than `self` is.
    member: Option<Cow<'a, Member>>,
    guard: OpGuard<'a>,
}

impl Target {
    /// Begins an operation.
    #[inline(always)]
    pub(crate) fn enter(self: &Arc<Self>, call: Call) -> Result<Entry<'_>> {
        self.enter_asking(call, true)
    }

    /// [`enter`](Self::enter), which fails if the stream is capturing. That error calls the operation
    /// `what`.
    pub(crate) fn enter_uncaptured(self: &Arc<Self>, call: Call, what: &str) -> Result<Entry<'_>> {
        let entry = self.enter(call)?;
        entry.check_uncaptured(what)?;
        Ok(entry)
    }

    /// [`enter`](Self::enter). Without `ask`, a capture that another library has begun since the
    /// driver was last asked goes unnoticed.
    #[inline(always)]
    pub(super) fn enter_asking(self: &Arc<Self>, call: Call, ask: bool) -> Result<Entry<'_>> {
        self.state.check_usable(call.op)?;
        let guard = self.state.guard_after_due();
        let member = if guard.flags.is_empty() {
            None
        // SAFETY: the entry keeps the guard for as long as it has the reference.
        } else if let Some(member) = unsafe { &*self.ours.get() }.get() {
            member.recording.check_thread(call.op)?;
            Some(Cow::Borrowed(member))
        } else {
            self.ask_driver(call.op, ask)?.map(Cow::Owned)
        };
        Ok(Entry { call, member, guard })
    }

    /// The stream's place in a capture at this moment, for a caller that queues nothing itself.
    pub(crate) fn member(self: &Arc<Self>, call: Call) -> Result<Option<Member>> {
        self.state.check_usable(call.op)?;
        let flags = self.state.flags();
        if flags.is_empty()
            || flags == Flags::EXPOSED
                && self.state.handle.capture_status()?.0 == CaptureStatus::None
        {
            return Ok(None);
        }
        Ok(self.enter(call)?.member().cloned())
    }
}

impl Entry<'_> {
    /// The stream's place in a capture or a planned step.
    #[inline]
    pub(crate) fn member(&self) -> Option<&Member> {
        self.member.as_deref()
    }

    /// Refuses `what`, which has no place in a graph, if the stream is capturing.
    pub(crate) fn check_uncaptured(&self, what: &str) -> Result<()> {
        if self.member.is_none() {
            return Ok(());
        }
        let message =
            format!("{what} cannot be part of a graph, and {} is capturing", self.describe());
        Err(Error::new(ErrorKind::Capture, self.call.op, message)
            .with_help("do it before the capture, or after the graph is launched"))
    }

    pub(super) fn is_planned(&self) -> bool {
        self.member().is_some_and(|member| member.recording.is_planned())
    }

    /// Validates `op`, and tells observers that it is coming. Returns `false` if it does nothing.
    #[inline]
    pub(super) fn admit(&self, op: &Op<'_>) -> Result<bool> {
        op.validate(self.call.op, self.context())?;
        if op.peers(self.context()).is_some() {
            self.check_uncaptured("a copy of another device's memory")?;
        }
        match &op.kind {
            Kind::Kernel(launch) if launch.is_empty() => return Ok(false),
            Kind::Record(_) => {}
            _ => self.announce(),
        }
        Ok(true)
    }

    /// The stream that observers are told its work is on. A planned step runs as if on one stream.
    pub(super) fn reported_id(&self) -> StreamId {
        match self.member() {
            Some(member) if member.recording.is_planned() => member.recording.origin,
            _ => self.id(),
        }
    }

    /// Tells observers of something that happens on the stream.
    #[inline]
    pub(super) fn emit<'b>(&self, action: impl Into<Action<'b>>) {
        let capture = self.member().map(|member| member.recording.id);
        self.runtime.hub.emit(capture, self.call.location, || action);
    }
}

impl<'a> Deref for Entry<'a> {
    type Target = Locked<'a>;

    #[inline]
    fn deref(&self) -> &Locked<'a> {
        &self.guard
    }
}
