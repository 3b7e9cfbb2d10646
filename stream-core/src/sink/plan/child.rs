//! Capturing an opaque operation of a planned step into a child graph.

use scopeguard::ScopeGuard;

use super::PlanSink;
use crate::base::{Arc, Mutex};
use crate::driver::{GraphContents, GraphHandle};
use crate::op::{Op, Part};
use crate::plan::{Child, Closure, Fingerprint, Work};
use crate::sink::BROKEN_CAPTURE_HELP;
use crate::{ErrorKind, Result};

/// Adds `op` as a child graph: the last step's if nothing about it has changed, or else a new one.
pub(super) fn add(sink: &PlanSink<'_>, op: &mut Op<'_>) -> Result<()> {
    let entry = sink.entry;
    let fingerprint = Fingerprint::of(op, entry.call.location);
    let unchanged = sink.edit(|plan| {
        plan.check_not_nested(entry.call.op, true)?;
        Ok(fingerprint.as_ref().and_then(|known| plan.planner.unchanged_child(known, entry)))
    })?;
    // A new child keeps the operation's values itself, as later steps may use it again.
    let kept = op.kept.take_if(|_| unchanged.is_none());
    sink.edit(|plan| plan.log.retained.add_op(entry.call.op, op, false))?;
    if let Some(child) = unchanged {
        return add_node(sink, op, &child);
    }
    begin_capture(sink)?;
    let on_panic = scopeguard::guard(sink, |sink| _ = end_capture(sink, true));
    // SAFETY: `op` is valid. The step keeps its memory and its code, and the child its values.
    let issued = unsafe { op.issue(&entry.handle, true) };
    let (graph, contents, closure) = match end_capture(ScopeGuard::into_inner(on_panic), false) {
        Ok(ended) => ended,
        Err(error) => return issued.and(Err(error)),
    };
    let child = Child {
        name: op.name.to_owned(),
        graph,
        contents,
        fingerprint: fingerprint.filter(|_| issued.is_ok() && !closure.has_set_up),
        closure,
        context: entry.context().serial,
        _kept: Mutex::new(kept.map(std::mem::take).unwrap_or_default()),
    };
    // What a closure queued before it failed stays in the step, as it would stay on a stream.
    add_node(sink, op, &Arc::new(child))?;
    issued
}

fn add_node(sink: &PlanSink<'_>, op: &Op<'_>, child: &Arc<Child>) -> Result<()> {
    sink.edit(|plan| {
        let retained = &mut plan.log.retained;
        for local in &child.closure.locals {
            retained.parts.push(Part::Local { local: local.clone(), sets_up: false });
        }
        retained.values.get_mut().push(Box::new(child.clone()));
        plan.add_node(sink.entry, op, Work::Child(child.clone()));
        Ok(())
    })
}

/// Has the driver capture the stream for one operation.
fn begin_capture(sink: &PlanSink<'_>) -> Result<()> {
    sink.edit(|plan| {
        plan.planner.stop_watching(sink.entry);
        if let Err(error) = plan.planner.begin_capture(sink.entry) {
            plan.planner.watch(sink.entry);
            return Err(error);
        }
        plan.planner.open_closure(sink.entry.id());
        Ok(())
    })
}

fn end_capture(
    sink: &PlanSink<'_>,
    has_panicked: bool,
) -> Result<(GraphHandle, GraphContents, Closure)> {
    let entry = sink.entry;
    let captured = entry.handle.end_capture().and_then(|mut graph| {
        let contents = graph.contents()?;
        Ok((graph, contents))
    });
    let closure = sink.edit(|plan| {
        let closure = plan.planner.closure.take().expect("`begin_capture` opened it");
        if captured.is_err() || has_panicked {
            plan.planner.fail_for_lost_work();
        }
        // The closure may have kept the stream's handle, as a cuBLAS handle does.
        entry.expose();
        plan.planner.watch(entry);
        Ok(closure)
    })?;
    match captured {
        Ok((graph, contents)) => Ok((graph, contents, closure)),
        Err(error) if error.kind() == ErrorKind::CaptureFailed => {
            Err(error.with_help(BROKEN_CAPTURE_HELP))
        }
        Err(error) => Err(error),
    }
}
