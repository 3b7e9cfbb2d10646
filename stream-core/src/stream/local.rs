//! Values kept with a stream.

use std::any::Any;

use super::{Hold, Slot};
use crate::engine::Engine;
use crate::graph::Member;
use crate::observe::GraphId;
use crate::retire::Thing;
use crate::shared::Ref;
use crate::sync::{Arc, AtomicU64, Ordering};
use crate::{BoxError, Error, Result, Stream};

/// Its holders, a stream and the graphs that used it, let go only once the device is done.
pub(crate) struct Local {
    value: Arc<dyn Any + Send + Sync>,
    /// What keeps a borrowed stream alive until the value is dropped.
    owners: Vec<Arc<dyn Send + Sync>>,
    /// Set for another library's handle, whose destructor may synchronise the device.
    disruptive: Option<Ref<Engine>>,
    /// The id of the graph whose first launch sets it up, until that launch; otherwise 0.
    built_by: AtomicU64,
}

impl Local {
    pub(crate) fn set_built_by(&self, graph: Option<GraphId>) {
        self.built_by.store(graph.map_or(0, |graph| graph.0), Ordering::Relaxed);
    }

    /// Whether it is set up for work in the capture `graph`, or in none.
    fn serves(&self, graph: Option<GraphId>) -> bool {
        let built_by = self.built_by.load(Ordering::Relaxed);
        built_by == 0 || graph == Some(GraphId(built_by))
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        if let Some(engine) = &self.disruptive {
            let kept = (
                std::mem::replace(&mut self.value, Arc::new(())),
                std::mem::take(&mut self.owners),
            );
            engine.retire([], Thing::Disruptive(Box::new(move |_| drop(kept))));
        }
    }
}

impl Hold<Slot> {
    /// `member` is the stream's place in a capture, whose graph then keeps the value.
    pub(crate) fn local<T: Send + Sync + 'static>(
        &self,
        member: Option<&Member>,
        disruptive: bool,
        init: impl FnOnce() -> Result<T, BoxError>,
    ) -> Result<Arc<T>> {
        let graph = member.map(|member| member.recording.id);
        let known = find::<T>(&self.tenant.lock().locals, graph);
        let (local, sets_up) = match known {
            Some(local) => (local, false),
            None => {
                let before = member.map(Member::steps);
                (self.build_local(graph, disruptive, init)?, before != member.map(Member::steps))
            }
        };
        if let Some(member) = member {
            member.use_local(&local, sets_up);
        }
        Ok(local.value.clone().downcast().expect("it was found by its type"))
    }

    #[cold]
    fn build_local<T: Send + Sync + 'static>(
        &self,
        graph: Option<GraphId>,
        disruptive: bool,
        init: impl FnOnce() -> Result<T, BoxError>,
    ) -> Result<Arc<Local>> {
        let relaxed = self.engine().relax();
        let value = Arc::new(init().map_err(Error::other)?);
        drop(relaxed);
        let (owners, disruptive) = (self.owners(), disruptive.then(|| self.engine().clone()));
        let new = Arc::new(Local { value, owners, disruptive, built_by: AtomicU64::new(0) });
        let mut tenant = self.tenant.lock();
        let is_unbuilt = |local: &mut Arc<Local>| local.value.is::<T>() && !local.serves(graph);
        let unbuilt: Vec<_> = tenant.locals.extract_if(.., is_unbuilt).collect();
        // Another thread may have built one meanwhile.
        let local = find::<T>(&tenant.locals, graph).unwrap_or_else(|| {
            tenant.locals.push(new.clone());
            new.clone()
        });
        drop(tenant);
        if !unbuilt.is_empty() {
            self.engine().retire([self.to_arc()], Thing::Value(Box::new(unbuilt)));
        }
        Ok(local)
    }
}

fn find<T: 'static>(locals: &[Arc<Local>], graph: Option<GraphId>) -> Option<Arc<Local>> {
    locals.iter().find(|local| local.value.is::<T>() && local.serves(graph)).cloned()
}

impl Stream {
    /// The stream's value of type `T`, such as a workspace, which `init` builds on first use.
    ///
    /// It is released after the stream's last holder lets go and its work is done, and never passes
    /// to the next holder. It must not hold the stream, or neither is ever released. If `init`
    /// queues work in a capture, then until that graph is launched the value is built anew for any
    /// other use. For a handle of another library, use
    /// [`DeviceContext::local`](crate::DeviceContext::local).
    ///
    /// A [`Graph`](crate::Graph) uses the values of the streams that it was captured on, wherever
    /// it is launched, so order it with their other work. [`GraphCache`](crate::GraphCache) does
    /// that for its steps.
    pub fn local<T: Send + Sync + 'static>(
        &self,
        init: impl FnOnce() -> Result<T, BoxError>,
    ) -> Result<Arc<T>> {
        self.slot.admit("local")?;
        self.slot.local(self.slot.member("local", true)?.as_ref(), false, init)
    }
}
