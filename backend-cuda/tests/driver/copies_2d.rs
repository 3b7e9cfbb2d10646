//! Copies of rows, on a stream and in a graph.

use stream_core_types::{Captures as _, Copy2d, Memory as _, NodeWork, RawExec, RawGraph, RawNode};

use crate::fake::Fake;

const NEAR: Copy2d =
    Copy2d { from: 0x10, from_stride: 8, to: 0x90, to_stride: 6, width: 4, rows: 2 };
const FAR: Copy2d = Copy2d { to_stride: 1 << 31, ..NEAR };

#[test]
fn rows_take_one_call_unless_they_are_too_far_apart() {
    // SAFETY: the fake touches no memory.
    let copy = |fake: &Fake, copy| unsafe { fake.driver.copy_2d(fake.stream(1), copy) };
    let fake = Fake::new();
    assert_eq!(
        fake.calls("cuMem", || copy(&fake, NEAR).unwrap()),
        ["cuMemcpy2DAsync_v2([10, 90, 4, 8, 6, 2]) in 101"]
    );
    assert_eq!(
        fake.calls("cuMem", || copy(&fake, FAR).unwrap()),
        ["cuMemcpyAsync(90, 10, 4) in 101", "cuMemcpyAsync(80000090, 18, 4) in 101"]
    );
}

#[test]
fn a_node_that_copies_rows_is_a_child_graph_so_that_it_can_be_patched() {
    let fake = Fake::new();
    let (driver, context) = (fake.driver, fake.context(0));
    // SAFETY: the fake takes any graph and node, and runs nothing.
    let add =
        |copy| unsafe { driver.add_node(context, RawGraph(0xa), NodeWork::Copy2d(copy), 0, &[]) };
    // SAFETY: as above.
    let patch = |copy| unsafe {
        driver.patch_node(context, RawExec(0xe), RawNode(3), NodeWork::Copy2d(copy))
    };
    assert_eq!(
        fake.calls("cuGraph", || add(NEAR).unwrap()),
        [
            "cuGraphCreate(0) in 100",
            "cuGraphAddMemcpyNode([], [10, 90, 4, 8, 6, 2], 100) in 100",
            "cuGraphAddChildGraphNode([], b) in 100",
            "cuGraphDestroy(b) in 100",
        ]
    );
    assert_eq!(
        fake.calls("cuGraph", || assert!(patch(FAR).unwrap()))[1..],
        [
            "cuGraphAddMemcpyNode([], [10, 90, 4], 100) in 100",
            "cuGraphAddMemcpyNode([], [18, 80000090, 4], 100) in 100",
            "cuGraphExecChildGraphNodeSetParams(e, 3, b) in 100",
            "cuGraphDestroy(b) in 100",
        ]
    );
    fake.fail_once("cuGraphExecChildGraphNodeSetParams", 910);
    assert!(!patch(NEAR).unwrap());
    fake.fail_once("cuGraphAddMemcpyNode", 2);
    assert_eq!(fake.calls("cuGraphDestroy", || add(NEAR).unwrap_err()).len(), 1);
}
