//! The order in which a warp's diverged lanes run.
//!
//! The lanes at the step of the lowest rank run first. Every step outranks those that lead to it,
//! but for the head of a loop, and all of a loop comes before what follows it. So lanes wait where
//! branches join and where loops end, wherever the compiler has put those places in the text.

use crate::run::code::{ALWAYS, Action, Control, Step};

/// Loops that are nested more deeply keep the order in which their steps were found. That bounds
/// the time, and only makes lanes meet later.
const MAX_DEPTH: usize = 24;

/// Steps that can all reach each other, or a single step. The first is the one that is entered.
struct Component {
    steps: Vec<usize>,
    depth: usize,
}

/// Gives each step that can be reached a rank of its own.
pub(super) fn assign_ranks(steps: &mut [Step]) {
    let mut marks = vec![Mark::Outside; steps.len()];
    let mut pending = vec![Component { steps: (0..steps.len()).collect(), depth: 0 }];
    let mut rank = 0;
    while let Some(Component { steps: members, depth }) = pending.pop() {
        let is_split = members.len() > 1 && depth < MAX_DEPTH;
        let ranked = if is_split { &members[..1] } else { &members[..] };
        for &index in ranked {
            steps[index].rank = rank;
            rank += 1;
        }
        if is_split {
            for inner in components_after_head(steps, &members, &mut marks) {
                pending.push(Component { steps: inner, depth: depth + 1 });
            }
        }
    }
}

/// The `nth` of the steps that may follow the one at `index`.
fn successor(steps: &[Step], index: usize, nth: usize) -> Option<usize> {
    let step = &steps[index];
    let (targets, always_leaves): (&[usize], bool) = match &step.action {
        Action::Branch(target) => (std::slice::from_ref(target), true),
        Action::Control(control) => match &**control {
            Control::BranchByIndex { targets, .. } => (targets, true),
            Control::Return | Control::Exit => (&[], true),
            _ => (&[], false),
        },
        _ => (&[], false),
    };
    let goes_on = !always_leaves || step.guard.predicate != ALWAYS;
    targets.get(nth).copied().or((goes_on && nth == targets.len()).then_some(index + 1))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mark {
    /// It is not being searched, or its component has been found.
    Outside,
    Unvisited,
    /// It is at this place on the stack of steps whose components are not yet known.
    Open(usize),
}

struct Visit {
    step: usize,
    /// How many of its successors have been tried.
    tried: usize,
    /// Its place on the stack of open steps.
    place: usize,
    /// The lowest such place that it can reach.
    lowest: usize,
}

/// The components that `members` form without the edges to their first, from last to first.
/// This is Tarjan's search for strongly connected components, with no recursion.
fn components_after_head(steps: &[Step], members: &[usize], marks: &mut [Mark]) -> Vec<Vec<usize>> {
    for &member in &members[1..] {
        marks[member] = Mark::Unvisited;
    }
    let mut components = Vec::new();
    let mut open = vec![members[0]];
    let mut visits = vec![Visit { step: members[0], tried: 0, place: 0, lowest: 0 }];
    while let Some(visit) = visits.last_mut() {
        if let Some(next) = successor(steps, visit.step, visit.tried) {
            visit.tried += 1;
            match marks[next] {
                Mark::Outside => {}
                Mark::Open(place) => visit.lowest = visit.lowest.min(place),
                Mark::Unvisited => {
                    let place = open.len();
                    marks[next] = Mark::Open(place);
                    open.push(next);
                    visits.push(Visit { step: next, tried: 0, place, lowest: place });
                }
            }
            continue;
        }
        let Visit { place, lowest, .. } = *visit;
        visits.pop();
        let Some(parent) = visits.last_mut() else { break };
        parent.lowest = parent.lowest.min(lowest);
        if lowest == place {
            let component = open.split_off(place);
            for &step in &component {
                marks[step] = Mark::Outside;
            }
            components.push(component);
        }
    }
    for &member in members {
        marks[member] = Mark::Outside;
    }
    components
}
