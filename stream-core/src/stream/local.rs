//! Values kept with a stream.

use std::any::Any;

use super::{Hold, Slot};
use crate::engine::Engine;
use crate::graph::Member;
use crate::retire::Thing;
use crate::shared::Ref;
use crate::sync::{Arc, AtomicBool, Ordering};
use crate::{BoxError, Error, Result, Stream};

/// Its holders, a stream and the graphs that used it, let go only once the device is done.
pub(crate) struct Local {
    value: Arc<dyn Any + Send + Sync>,
    /// What keeps a borrowed stream alive until the value is dropped.
    owner: Option<Arc<dyn Send + Sync>>,
    /// Set for another library's handle, whose destructor may synchronise the device.
    disruptive: Option<Ref<Engine>>,
    void: AtomicBool,
}

impl Local {
    /// The work that was to set it up was captured and will never run, so it must be built anew.
    pub(crate) fn void(&self) {
        self.void.store(true, Ordering::Relaxed);
    }

    fn is_void(&self) -> bool {
        self.void.load(Ordering::Relaxed)
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        if let Some(engine) = &self.disruptive {
            let kept = (std::mem::replace(&mut self.value, Arc::new(())), self.owner.take());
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
        let known = find::<T>(&self.tenant.lock().locals);
        let (local, is_unbuilt) = match known {
            Some(local) => (local, false),
            None => {
                let before = member.map(Member::steps);
                (self.build_local(disruptive, init)?, before != member.map(Member::steps))
            }
        };
        if let Some(member) = member {
            member.use_local(&local, is_unbuilt);
        }
        Ok(local.value.clone().downcast().expect("it was found by its type"))
    }

    #[cold]
    fn build_local<T: Send + Sync + 'static>(
        &self,
        disruptive: bool,
        init: impl FnOnce() -> Result<T, BoxError>,
    ) -> Result<Arc<Local>> {
        let relaxed = self.engine().relax();
        let value = Arc::new(init().map_err(Error::other)?);
        drop(relaxed);
        let (owner, disruptive) = (self.owner(), disruptive.then(|| self.engine().clone()));
        let new = Arc::new(Local { value, owner, disruptive, void: AtomicBool::new(false) });
        let mut tenant = self.tenant.lock();
        let void: Vec<_> = tenant.locals.extract_if(.., |local| local.is_void()).collect();
        // Another thread may have built one meanwhile.
        let local = find::<T>(&tenant.locals).unwrap_or_else(|| {
            tenant.locals.push(new.clone());
            new.clone()
        });
        drop(tenant);
        if !void.is_empty() {
            self.engine().retire([self.to_arc()], Thing::Value(Box::new(void)));
        }
        Ok(local)
    }
}

fn find<T: 'static>(locals: &[Arc<Local>]) -> Option<Arc<Local>> {
    locals.iter().find(|local| local.value.is::<T>() && !local.is_void()).cloned()
}

impl Stream {
    /// The stream's value of type `T`, such as a workspace, which `init` builds on first use.
    ///
    /// It is released after the stream's last holder lets go and its work is done, and never passes
    /// to the next holder. It must not hold the stream, or neither is ever released. If `init` queues
    /// work in a capture that is never launched, the value is built anew. For a handle of another
    /// library, use [`DeviceContext::local`](crate::DeviceContext::local).
    ///
    /// A [`Graph`](crate::Graph) uses the values of the streams that it was captured on, wherever it
    /// is launched, so order it with their other work. [`GraphCache`](crate::GraphCache) does that
    /// for its steps.
    pub fn local<T: Send + Sync + 'static>(
        &self,
        init: impl FnOnce() -> Result<T, BoxError>,
    ) -> Result<Arc<T>> {
        self.slot.admit("local")?;
        self.slot.local(self.slot.member("local", true)?.as_ref(), false, init)
    }
}
