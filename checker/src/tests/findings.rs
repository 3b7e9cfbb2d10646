//! The fields, text and folding of findings.

use super::*;

#[test]
fn a_race_names_both_sides_the_bytes_and_the_fix() {
    let mut rig = Rig::default();
    let a = rig.stream_with(0, false, Some("loader"));
    let b = rig.stream();
    let x = rig.allocate(false);
    let line = line!();
    rig.act(Action::Work { stream: a, name: "produce", accesses: &[x.write(0..32)] });
    rig.drop_stream(a);
    rig.act(Action::Work { stream: b, name: "consume", accesses: &[x.read(24..32)] });

    let finding = rig.expect_one(ReadAfterWrite);
    let (earlier, later) = (finding.earlier().unwrap(), finding.later());
    assert_eq!((earlier.name(), earlier.stream_name()), ("produce", Some("loader")));
    assert!(earlier.is_write() && !later.is_write() && !later.is_captured());
    let file = file!();
    let (first, second) = (line + 1, line + 3);
    let expected = format!(
        "write/read race on bytes 24..32 of allocation 3
  earlier: \"produce\" writes on stream 1 (device 0) \"loader\" at {file}:{first}:9
  later:   \"consume\" reads on stream 2 (device 0) at {file}:{second}:9
  fix:     between the two, make stream 2 (device 0) wait for stream 1 (device 0) \"loader\" with \
         `later.wait_stream(&earlier)` or `later.wait(&earlier.record()?)`"
    );
    assert_eq!(finding.to_string(), expected);
}

#[test]
fn memory_that_is_no_allocation_goes_by_its_name() {
    let (mut rig, [a, b]) = Rig::with_streams();
    let named = |access| crate::Access { name: Some("weights".into()), ..access };
    rig.work(a, &[named(FOREIGN.write(0..12))]);
    rig.work(b, &[named(FOREIGN.read(0..12))]);
    let text = rig.expect_one(ReadAfterWrite).to_string();
    assert!(text.contains("addresses 0x1000..0x100c of \"weights\""), "{text}");
}

#[test]
fn a_host_access_names_addresses_and_a_host_wait() {
    let (mut rig, [a]) = Rig::with_streams();
    rig.work(a, &[FOREIGN.write(0..16)]);
    rig.host(FOREIGN.read(8..32));
    let text = rig.expect_one(HostAccess).to_string();
    for part in [
        "addresses 0x1008..0x1010 of foreign memory",
        "read by the host at ",
        "wait for stream 1 (device 0) with `stream.synchronize()`",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn repeats_are_folded_until_taken() {
    let (mut rig, [a, b]) = Rig::with_streams();
    for round in 1..=2 {
        for _ in 0..5 {
            rig.work(a, &[FOREIGN.write(0..8)]);
            rig.work(b, &[FOREIGN.write(0..8)]);
        }
        assert_eq!(rig.announced.len(), round);
        let finding = rig.expect_one(WriteAfterWrite);
        assert_eq!(finding.count(), 9);
        assert!(finding.to_string().contains("(seen 9 times)"));
        rig.sync(Scope::Device(0));
    }
}

#[test]
fn other_call_sites_are_other_findings() {
    let (mut rig, [a, b]) = Rig::with_streams();
    rig.work(a, &[FOREIGN.write(0..8)]);
    rig.work(b, &[FOREIGN.read(0..8)]);
    rig.work(b, &[FOREIGN.read(0..8)]);
    rig.expect(&[ReadAfterWrite, ReadAfterWrite]);
}

#[test]
fn an_overlap_in_several_runs_is_reported_whole_and_counted_once() {
    let (mut rig, [a, b]) = Rig::with_streams();
    let x = rig.allocate(false);
    rig.work(a, &[x.write(0..32)]);
    rig.work(a, &[x.read(8..16)]);
    rig.work(b, &[x.read(4..24)]);
    let finding = rig.expect_one(ReadAfterWrite);
    assert_eq!((finding.offsets(), finding.count()), (Some(4..24), 1));
    assert_eq!(rig.announced[0].offsets(), Some(4..24));
}
