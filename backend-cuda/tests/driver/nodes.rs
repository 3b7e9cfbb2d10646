//! Building and patching graphs node by node.

use std::ffi::c_void;
use std::ptr;

use stream_core_types::{
    Captures as _, Devices as _, ErrorKind, HostFn, NodeEdge, NodeWork, RawEvent, RawExec,
    RawGraph, RawKernel, RawNode, Result,
};

use crate::fake::Fake;
use crate::kernels::launch;

const COPY: NodeWork<'_> = NodeWork::Copy { from: 0x10, to: 0x20, bytes: 8 };

fn kernel() -> NodeWork<'static> {
    NodeWork::Kernel(launch(RawKernel(9)))
}

fn add(fake: &Fake, work: NodeWork<'_>, priority: i32, after: &[(usize, bool)]) -> Result<RawNode> {
    let after: Vec<_> =
        after.iter().map(|&(from, overlap)| NodeEdge { from: RawNode(from), overlap }).collect();
    // SAFETY: the fake takes any graph and node, and runs nothing.
    unsafe { fake.driver.add_node(fake.context(0), RawGraph(0xb), work, priority, &after) }
}

fn patch(fake: &Fake, node: RawNode, work: NodeWork<'_>) -> Result<bool> {
    // SAFETY: the fake takes any graph and node, and runs nothing.
    unsafe { fake.driver.patch_node(fake.context(0), RawExec(0xe), node, work) }
}

#[test]
fn each_kind_of_work_reaches_the_driver_whole() {
    extern "C" fn nothing(_: *mut c_void) {}
    let fake = Fake::new();
    let check = |work: NodeWork<'_>, kind: &str, suffix: &str, shown: &str| {
        assert_eq!(
            fake.calls("cuGraph", || add(&fake, work.clone(), 0, &[(4, false)]).unwrap()),
            [format!("cuGraphAdd{kind}Node{suffix}([4], {shown}) in 100")]
        );
        assert_eq!(
            fake.calls("cuGraph", || assert!(patch(&fake, RawNode(3), work).unwrap())),
            [format!("cuGraphExec{kind}NodeSetParams{suffix}(e, 3, {shown}) in 100")]
        );
    };
    let fill = |pattern, stride, count| NodeWork::Fill { address: 0x10, pattern, stride, count };
    check(kernel(), "Kernel", "_v2", "[9, 1, 2, 3, 4, 5, 6, 7, a, b]");
    check(COPY, "Memcpy", "", "[10, 20, 8], 100");
    check(fill(&[7, 7], 2, 5), "Memset", "", "[10, 0, 707, 2, 5, 1], 100");
    check(fill(&[7; 4], 8, 5), "Memset", "", "[10, 8, 7070707, 4, 1, 5], 100");
    check(fill(&[7], 8, 1), "Memset", "", "[10, 0, 7, 1, 1, 1], 100");
    let data = ptr::without_provenance_mut(0xd);
    check(NodeWork::Host(HostFn { function: nothing, data }), "Host", "", "d");
    check(NodeWork::Child(RawGraph(0xc)), "ChildGraph", "", "c");
    let odd = add(&fake, fill(&[7; 3], 3, 1), 0, &[]);
    assert_eq!(odd.unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(fake.current(), 0);
}

#[test]
fn a_kernel_gets_its_priority_and_its_programmatic_edges() {
    let fake = Fake::new();
    let after = [(7, true), (8, false)];
    assert_eq!(
        fake.calls("cuGraph", || add(&fake, kernel(), 2, &after).unwrap()),
        [
            "cuGraphAddKernelNode_v2([8], [9, 1, 2, 3, 4, 5, 6, 7, a, b]) in 100",
            "cuGraphKernelNodeSetAttribute(1, 2) in 100",
            "cuGraphAddDependencies_v2(7, 1, [1, 0, 1, 0, 0, 0, 0, 0], 1) in 100",
        ]
    );
    assert_eq!(fake.calls("cuGraph", || add(&fake, COPY, 2, &[]).unwrap()).len(), 1);
}

#[test]
fn a_refused_patch_is_no_error_but_a_fault_is() {
    let fake = Fake::new();
    for code in [1, 801, 910] {
        fake.fail_once("cuGraphExecMemcpyNodeSetParams", code);
        assert!(!patch(&fake, RawNode(3), COPY).unwrap());
    }
    fake.fail_once("cuGraphExecMemcpyNodeSetParams", 700);
    assert_eq!(patch(&fake, RawNode(3), COPY).unwrap_err().kind(), ErrorKind::DeviceFault);

    let empty = add(&fake, NodeWork::Empty, 0, &[]).unwrap();
    assert!(patch(&fake, empty, NodeWork::Empty).unwrap());
    assert!(!patch(&fake, RawNode(3), NodeWork::Empty).unwrap());
}

#[test]
fn an_older_driver_or_card_lacks_only_the_ability() {
    let overlap = |fake: &Fake, ordinal| fake.driver.open_device(ordinal).unwrap().overlap;
    let fake = Fake::new();
    assert_eq!([overlap(&fake, 0), overlap(&fake, 1)], [true, false]);

    let fake = Fake::load("cuda_12_0").unwrap();
    assert!(!overlap(&fake, 0));
    assert!(patch(&fake, add(&fake, COPY, 0, &[(1, false)]).unwrap(), COPY).unwrap());
    let error = add(&fake, kernel(), 0, &[(1, true)]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

#[test]
fn a_graph_is_made_and_counted_with_no_context_current() {
    let fake = Fake::new();
    let context = fake.context(1);
    fake.be_strict();
    // SAFETY: primary contexts stay live, and the fake takes any graph.
    unsafe {
        assert_eq!(fake.driver.create_graph(context).unwrap(), RawGraph(0xb));
        assert_eq!(fake.driver.count_nodes(RawGraph(0xa)).unwrap(), 4);
    }
}

#[test]
fn cluster_shapes_are_described_with_the_edges_around_them() {
    let fake = Fake::new();
    // SAFETY: primary contexts stay live, and the fake takes any graph.
    let describe =
        |graph| unsafe { fake.driver.fixed_attributes(fake.context(0), RawGraph(graph)) };
    let (kernel, edges) = ([3, 4, 2, 1, 1], [0, 0, 2, 1, 0, 0]);
    assert_eq!(describe(0xa).unwrap(), Some([&kernel[..], &edges].concat()));
    assert_eq!(describe(0xf).unwrap(), Some(Vec::new()));
}

#[test]
fn copies_of_unknown_memory_and_allocations_with_no_free_are_counted() {
    let fake = Fake::new();
    let count = |graph| {
        // SAFETY: primary contexts stay live, and the fake takes any graph.
        let found = unsafe { fake.driver.graph_memory(fake.context(0), RawGraph(graph)) }.unwrap();
        [found.copies, found.unpinned_copies, found.allocations, found.unfreed_allocations]
    };
    assert_eq!(count(0xa), [1, 0, 0, 0]);
    assert_eq!(count(0xd), [6, 3, 3, 1]);
    fake.fail_once("cuGraphMemcpyNodeGetParams", 801);
    assert_eq!(count(0xa), [1, 0, 0, 0]);
    assert_eq!(fake.current(), 0);
}

#[test]
fn a_record_is_captured_added_found_and_patched() {
    let (fake, work) = (Fake::new(), NodeWork::Record(RawEvent(0x77)));
    let context = fake.context(0);
    // SAFETY: primary contexts stay live, and the fake takes any event and graph.
    unsafe {
        let stream = fake.stream(0);
        assert_eq!(
            fake.calls("cuEvent", || fake.driver.capture_record(RawEvent(0x77), stream).unwrap()),
            ["cuEventRecordWithFlags(77, 1) in 0"]
        );
        assert_eq!(
            fake.driver.record_nodes(context, RawGraph(0xf)).unwrap(),
            [(RawEvent(0x113), RawNode(19)), (RawEvent(0x114), RawNode(20))]
        );
    }
    assert_eq!(
        fake.calls("cuGraph", || patch(
            &fake,
            add(&fake, work.clone(), 2, &[(4, false)]).unwrap(),
            work
        )
        .unwrap()),
        [
            "cuGraphAddEventRecordNode([4], 77) in 100",
            "cuGraphExecEventRecordNodeSetEvent(e, 13, 77) in 100"
        ]
    );
    assert_eq!(fake.current(), 0);

    assert!(fake.driver.open_device(0).unwrap().event_nodes);
}
