//! Values that are kept with a stream.

use crate::base::{Arc, Call};
use crate::observe::GraphId;
use crate::op::Member;
use crate::queue::{Deferred, Local};
use crate::{BoxError, Error, Result, Stream};

impl Stream {
    /// The stream's value of type `T`, such as a workspace, which `init` builds on first use.
    ///
    /// It is dropped after the stream's last handle is, once its work is done, and never passes to
    /// the stream's next user. It must not hold the stream, or neither is ever released. If `init`
    /// queues work in a capture, then until that graph is launched the value is built anew for any
    /// other use. For a handle of another library, use
    /// [`DeviceContext::local`](crate::DeviceContext::local).
    ///
    /// A [`Graph`](crate::Graph) uses the values of the streams that it was captured on, wherever
    /// it is launched, so order it with their other work. Each of its launches repeats the work
    /// that `init` queued in its capture, so build a value that has state before capturing.
    /// [`GraphCache`](crate::GraphCache) orders its steps, and never repeats a set-up.
    pub fn local<T: Send + Sync + 'static>(
        &self,
        init: impl FnOnce() -> Result<T, BoxError>,
    ) -> Result<Arc<T>> {
        self.local_for(self.target().member(Call::new("local"))?.as_ref(), false, init)
    }

    /// `member` is the stream's place in a capture, whose graph then keeps the value. `disruptive`
    /// is whether the value's destructor may wait for the whole device.
    pub(super) fn local_for<T: Send + Sync + 'static>(
        &self,
        member: Option<&Member>,
        disruptive: bool,
        init: impl FnOnce() -> Result<T, BoxError>,
    ) -> Result<Arc<T>> {
        let graph = member.map(|member| member.recording.id);
        let known = find::<T>(&self.state().holder.lock().locals, graph);
        let (local, sets_up) = match known {
            Some(local) => (local, false),
            None => {
                let build = || self.context().driver.in_relaxed_mode(init).map_err(Error::other);
                let (value, sets_up) = match member {
                    Some(member) => member.set_up(build),
                    None => (build(), false),
                };
                (
                    self.add_local::<T>(
                        Local::new(self.state(), Arc::new(value?), disruptive),
                        graph,
                    ),
                    sets_up,
                )
            }
        };
        if let Some(member) = member {
            member.use_local(&local, sets_up);
        }
        Ok(local.value.clone().downcast().expect("it was found by its type"))
    }

    /// Stores a new value of type `T`, unless another thread has meanwhile, and returns the one that
    /// is stored. It replaces one that is still waiting for another graph to set it up.
    #[cold]
    fn add_local<T: 'static>(&self, new: Local, graph: Option<GraphId>) -> Arc<Local> {
        let (new, mut holder) = (Arc::new(new), self.state().holder.lock());
        let is_replaced =
            |local: &mut Arc<Local>| local.value.is::<T>() && !local.is_ready_for(graph);
        let replaced: Vec<_> = holder.locals.extract_if(.., is_replaced).collect();
        let local = find::<T>(&holder.locals, graph).unwrap_or_else(|| {
            holder.locals.push(new.clone());
            new.clone()
        });
        drop(holder);
        if !replaced.is_empty() {
            replaced.iter().for_each(|local| local.note_replaced());
            self.runtime().retire([self.state().clone()], Deferred::values(replaced));
        }
        local
    }
}

fn find<T: 'static>(locals: &[Arc<Local>], graph: Option<GraphId>) -> Option<Arc<Local>> {
    locals.iter().find(|local| local.value.is::<T>() && local.is_ready_for(graph)).cloned()
}
