//! Loads, stores and atomics in every state space, and the special registers.

use stream_core_ptx::run::ProblemKind;

use crate::device::{Test, assert_mentions, each};

#[test]
fn threads_know_where_they_are() {
    let body = "
        mov.u32 %r0, %tid.y; mov.u32 %r1, %tid.z; mov.u32 %r2, %ctaid.y; mov.u32 %r3, %laneid;
        mov.u32 %r4, %ntid.x; mov.u32 %r5, %ntid.y; mov.u32 %r6, %nctaid.x;
        mad.lo.u32 %r7, %r2, %r6, %b; mad.lo.u32 %r7, %r7, 3, %r1;
        mad.lo.u32 %r7, %r7, %r5, %r0; mad.lo.u32 %r7, %r7, %r4, %t;
        mov.u32 %r8, %warpid; mad.lo.u32 %r8, %r8, WARP_SZ, %r3;
        mov.u32 %r9, %lanemask_lt; popc.b32 %r9, %r9; mad.lo.u32 %r8, %r9, 1000, %r8;
        mad.wide.u32 %rd0, %r7, 4, %out; st.global.u32 [%rd0], %r8;";
    let mut test = Test::new("", body, 1).output(&[9; 6 * 45]).with(|launch| {
        launch.blocks = [2, 3, 1];
        launch.threads = [5, 3, 3];
    });
    assert_eq!(test.passes(), each(6 * 45, |index| index % 45 + index % 45 % 32 * 1000));
}

#[test]
fn each_lane_mask_has_the_lanes_that_it_names() {
    type Relation = fn(&u32, &u32) -> bool;
    let relations: [(&str, Relation); 5] =
        [("lt", u32::lt), ("le", u32::le), ("eq", u32::eq), ("ge", u32::ge), ("gt", u32::gt)];
    for (name, holds) in relations {
        let body = format!(
            "mov.u32 %r0, %lanemask_{name};
            mad.wide.u32 %rd0, %t, 4, %out; st.global.u32 [%rd0], %r0;"
        );
        let mask = |own| (0..32).filter(|lane| holds(lane, &own)).map(|lane| 1 << lane).sum();
        assert_eq!(Test::new("", &body, 32).output(&[0; 32]).passes(), each(32, mask), "{name}");
    }
}

#[test]
fn narrow_loads_extend_and_vectors_keep_their_order() {
    let body = "
        ld.global.s8 %r0, [%in+3]; ld.global.u8 %r1, [%in+3]; ld.global.s16 %rd0, [%in+2];
        ld.global.v4.u8 {%rs0, %rs1, %rs2, %rs3}, [%in]; ldu.global.v2.u64 {%rd1, %rd2}, [%in];
        st.global.v2.u32 [%out], {%r0, %r1}; st.global.u64 [%out+8], %rd0;
        st.global.v2.u64 [%out+16], {%rd2, %rd1};
        st.global.v4.u8 [%out+32], {%rs3, %rs2, %rs1, %rs0}; st.global.u16 [%out+38], %r0;
        st.global.v2.u32 [%out+40], {_, 7};";
    let out = Test::new("", body, 1).input(&[0x8102_0304, 1, 2, 3]).output(&[0; 12]).passes();
    assert_eq!(out[..4], [0xFFFF_FF81, 0x81, 0xFFFF_8102, u32::MAX]);
    assert_eq!(out[4..], [2, 3, 0x8102_0304, 1, 0x0403_0281, 0xFF81_0000, 0, 7]);
}

#[test]
fn one_generic_access_reaches_a_different_space_in_each_lane() {
    let declarations = ".shared .u32 shared; .const .u32 constant = 30; .global .u32 global = 40;";
    let body = "
        .local .u32 local; st.local.u32 [local], 10; st.u32 [shared], 20;
        cvta.local.u64 %rd0, local;
        setp.eq.u32 %p0, %t, 1; @%p0 cvta.shared.u64 %rd0, shared;
        setp.eq.u32 %p0, %t, 2; @%p0 cvta.const.u64 %rd0, constant;
        setp.eq.u32 %p0, %t, 3; @%p0 cvta.global.u64 %rd0, global;
        ld.u32 %r0, [%rd0];
        isspacep.local %p0, %rd0; @%p0 add.u32 %r0, %r0, 1;
        isspacep.shared %p0, %rd0; @%p0 cvta.to.shared.u64 %rd1, %rd0; @%p0 ld.shared.u32 %r1, [%rd1];
        @%p0 add.u32 %r0, %r0, %r1;
        isspacep.const %p0, %rd0; @%p0 add.u32 %r0, %r0, 3;
        isspacep.global %p0, %rd0; @%p0 add.u32 %r0, %r0, 4;
        st.u32 [%mine], %r0;";
    assert_eq!(Test::new(declarations, body, 4).passes(), [11, 40, 33, 44]);
}

#[test]
fn a_variable_may_start_with_the_address_of_another() {
    let declarations =
        ".global .u32 table[3] = {5, 6, 7}; .global .u64 pointer = generic(table) + 8;";
    let body = "ld.global.u64 %rd0, [pointer]; ld.u32 %r0, [%rd0]; st.u32 [%out], %r0;";
    assert_eq!(Test::new(declarations, body, 1).passes(), [7]);
}

#[test]
fn dynamic_shared_memory_has_the_size_of_the_launch() {
    let body = "
        mov.u32 %r0, dynamic; mad.lo.u32 %r0, %t, 4, %r0; mov.u32 %r1, %dynamic_smem_size;
        st.shared.u32 [%r0], %r1; ld.shared.u32 %r2, [%r0]; st.u32 [%mine], %r2;";
    let test = |bytes| {
        let test = Test::new(".extern .shared .align 4 .b8 dynamic[];", body, 8);
        test.with(|launch| launch.shared_bytes = bytes)
    };
    assert_eq!(test(32).passes(), [32; 8]);
    let fault = test(28).faults(ProblemKind::OutOfBounds);
    assert_mentions(&fault, &["thread (7, 0, 0)", "offset 28 of dynamic shared memory"]);
}

#[test]
fn memory_that_is_larger_than_the_cache_is_all_written() {
    let body = "
        mad.lo.u32 %r0, %b, 32, %t; mad.wide.u32 %rd0, %r0, 1024, %out;
        ld.global.u32 %r1, [%rd0]; add.u32 %r1, %r1, %r0; st.global.u32 [%rd0+4], %r1;";
    let out = Test::new("", body, 32).blocks(32).output(&vec![3; 1 << 18]).passes();
    assert!(out == each(1 << 18, |index| if index % 256 == 1 { index / 256 + 3 } else { 3 }));
}

#[test]
fn each_atomic_sees_a_value_of_its_own() {
    let body = "
        atom.global.add.u32 %r0, [%in], 1; mad.wide.u32 %rd0, %r0, 4, %out;
        red.global.add.u32 [%rd0], 1;";
    assert_eq!(Test::new("", body, 50).blocks(3).output(&[0; 150]).passes(), [1; 150]);
}

#[test]
fn the_seed_picks_the_order_of_blocks_and_of_warps() {
    let body = "
        mad.lo.u32 %r1, %b, 128, %t; atom.global.add.u32 %r0, [%in], 1;
        mad.wide.u32 %rd0, %r0, 4, %out; st.global.u32 [%rd0], %r1;";
    let order = |seed| Test::new("", body, 128).blocks(4).output(&[0; 512]).seed(seed).passes();
    assert_eq!(order(1), order(1));
    let firsts: Vec<u32> = (0..8).map(|seed| order(seed)[0]).collect();
    assert!(firsts.iter().any(|first| first / 128 != firsts[0] / 128));
    assert!(firsts.iter().any(|first| first % 128 != firsts[0] % 128));
}

const COPY: &str = "
    mov.u32 %r0, tile; mad.lo.u32 %r0, %t, 32, %r0; mad.wide.u32 %rd0, %t, 32, %in;
    mad.wide.u32 %rd1, %t, 32, %out;
    cp.async.cg.shared.global [%r0], [%rd0], 16; cp.async.commit_group;
    cp.async.ca.shared.global [%r0+16], [%rd0+16], 16, 6; cp.async.commit_group;
    WAIT;
    ld.shared.v4.u32 {%r1, %r2, %r3, %r4}, [%r0]; st.v4.u32 [%rd1], {%r1, %r2, %r3, %r4};
    ld.shared.v4.u32 {%r1, %r2, %r3, %r4}, [%r0+16]; st.v4.u32 [%rd1+16], {%r1, %r2, %r3, %r4};";

#[test]
fn an_asynchronous_copy_lands_only_when_it_is_awaited() {
    let out = |wait| {
        let mut test = Test::new(".shared .align 16 .b8 tile[64];", &COPY.replace("WAIT", wait), 2);
        test = test.output(&[0; 16]);
        test.passes()[8..].to_vec()
    };
    let stale = u32::MAX;
    assert_eq!(out("cp.async.wait_all"), [8, 9, 10, 11, 12, 13, 0, 0]);
    assert_eq!(out("cp.async.wait_group 1"), [8, 9, 10, 11, stale, stale, stale, stale]);
    assert_eq!(out("cp.async.wait_group 2"), [stale; 8]);
}

#[test]
fn a_thread_can_wait_for_the_clock() {
    let body = "
        mov.u64 %rd0, %globaltimer;
        again: mov.u64 %rd1, %globaltimer; sub.u64 %rd1, %rd1, %rd0;
        setp.lt.u64 %p0, %rd1, 5000000; @%p0 bra again;
        st.u32 [%out], %rd1;";
    assert!(Test::new("", body, 1).passes()[0] >= 5_000_000);
}

#[test]
fn reserved_shared_memory_has_room_for_cooperative_groups() {
    let body = "
        mov.u32 %r0, %reserved_smem_offset_1; st.shared.u32 [%r0+284], 5;
        ld.shared.u32 %r1, [%r0+284]; st.u32 [%out], %r1;";
    assert_eq!(Test::new("", body, 1).passes(), [5]);
    Test::new("", "st.shared.u32 [0], 5;", 1).faults(ProblemKind::OutOfBounds);
}
