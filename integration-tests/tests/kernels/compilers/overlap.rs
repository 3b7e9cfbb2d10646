//! The rewrite behind `Source::overlap`.

use std::sync::LazyLock;

use fastrand::Rng;
use stream_core_ptx::{Module, Rewritten};

use super::samples;
use super::signature::{Block, Signature, assert_mock_reads};

const HEADER: &str = ".version 8.0 .target sm_90 .address_size 64";
const HINTS: &str = ".param .align 8 .b8 stream_core_hints[24]";

/// What the rewrite puts at the start of a kernel's body.
static PROLOGUE: LazyLock<String> = LazyLock::new(|| {
    let rewritten = with_overlap(&format!("{HEADER} .entry k {{}}")).unwrap();
    let (_, body) = rewritten.split_once('{').unwrap();
    body.strip_suffix('}').unwrap().to_owned()
});

/// The registers that the tests' statements use.
const REGISTERS: &str = ".reg .pred %p; .reg .f32 %f, %g; .reg .b32 %r; .reg .b64 %a;";

fn rewrite(ptx: &str) -> Option<Rewritten> {
    stream_core_ptx::with_overlap(&Module::parse(ptx).ok()?)
}

fn with_overlap(ptx: &str) -> Option<String> {
    rewrite(ptx).map(|rewritten| rewritten.text)
}

/// The kernels that overlap, in a module of these statements.
fn overlapping(statements: &str) -> Vec<String> {
    rewrite(&format!("{HEADER} {statements}")).into_iter().flat_map(|it| it.kernels).collect()
}

/// Rewritten text with its kernels' prologues and hidden parameters taken out again.
fn without_additions(ptx: &str) -> String {
    ptx.replace(&*PROLOGUE, "").replace(&format!(", {HINTS}"), "").replace(HINTS, "")
}

/// Statements of a body, and what each becomes.
const STATEMENTS: &[(&str, &str)] = &[
    ("ld.global.nc.f32 %f, [%a];", "ld.global.f32 %f, [%a];"),
    ("@!%p ld.global.ca.nc.v2.f32 {%f, %g}, [%a];", "@!%p ld.global.ca.v2.f32 {%f, %g}, [%a];"),
    ("ld.nc.global.L2::128B.f32 %f, [%a];", "ld.global.L2::128B.f32 %f, [%a];"),
    ("ld.global.L1::evict_last.nc.f32 %f, [%a];", "ld.global.L1::evict_last.f32 %f, [%a];"),
    ("ldu: ldu.global.f32 %f, [%a];", "ldu: ld.global.f32 %f, [%a];"),
    ("{ .reg .f32 ldu; ldu.f32 ldu, [%a]; }", "{ .reg .f32 ldu; ld.f32 ldu, [%a]; }"),
    (".loc 1 2 3 ldu.f32 %f, [%a];", ".loc 1 2 3 ld.f32 %f, [%a];"),
    (
        ".loc 1 2 3, function_name f+4, inlined_at 1 5 6 ldu.f32 %f, [%a];",
        ".loc 1 2 3, function_name f+4, inlined_at 1 5 6 ld.f32 %f, [%a];",
    ),
    (".pragma \"ld.global.nc;}\";", ".pragma \"ld.global.nc;}\";"),
    ("shfl.sync.bfly.b32 %f, %f, 1, 31, -1;", "shfl.sync.bfly.b32 %f, %f, 1, 31, -1;"),
    ("ld.volatile.shared.f32 %f, [%a];", "ld.volatile.shared.f32 %f, [%a];"),
];

/// Statements of a body that keep the whole module as it is.
const NEED_THEIR_TARGET: &[&str] = &[
    "shfl.bfly.b32 %f, %f, 1, 31;",
    "@%p vote.any.pred %p, %p;",
    "wmma.load.a.sync.row.m16n16k16.f16 {%r}, [%a];",
    "mov.b32 %r, undeclared;",
];

/// Statements of a body that keep the kernels which reach them as they are.
const UNFIT: &[&str] = &[
    "griddepcontrol.wait;",
    "tex.1d.v4.f32.s32 {%f, %f, %f, %f}, [%a, {%r}];",
    "tld4.r.2d.v4.f32.f32 {%f, %f, %f, %f}, [%a, {%f, %f}];",
    "suld.b.1d.b32.trap %r, [%a, {%r}];",
    "p: .callprototype _ (); call %a, p;",
    "call elsewhere;",
    "frobnicate.b32 %r;",
];

#[test]
fn the_prologue_signals_first_and_waits_last_on_one_line() {
    let place = |instruction| PROLOGUE.find(instruction).unwrap();
    assert!(place("griddepcontrol.launch_dependents") < place("prefetch"));
    assert!(PROLOGUE.ends_with(" griddepcontrol.wait; }") && !PROLOGUE.contains('\n'));
}

#[test]
fn the_version_and_the_target_are_raised_and_never_lowered() {
    for (before, after) in [
        ("6.0 .target sm_50", Some("8.0 .target sm_90")),
        ("8.0 .target compute_75, debug", Some("8.0 .target sm_90, debug")),
        ("7.7 .target sm_86, texmode_unified", Some("8.0 .target sm_90, texmode_unified")),
        ("8.0 .target sm_90a", Some("8.0 .target sm_90a")),
        ("10.0 .target sm_100f", Some("10.0 .target sm_100f")),
        ("8.0 .target sm_89a", None),
        ("3.1 .target sm_30", None),
        ("4.0 .target sm_13", None),
        ("4.0 .target sm_30, map_f64_to_f32", None),
        ("8 .target sm_90", None),
        ("8.0 .target sm_70 .target sm_80", None),
        ("8.0 .target sm_70 .address_size 32", None),
    ] {
        let expected =
            after.map(|after| format!(".version {after} .entry k({HINTS}) {{{}}}", *PROLOGUE));
        assert_eq!(with_overlap(&format!(".version {before} .entry k {{}}")), expected, "{before}");
    }
}

#[test]
fn no_declaration_keeps_other_kernels_from_overlapping() {
    for statement in [
        ".extern .shared .align 4 .b8 scratch[];",
        ".extern .func (.param .b64 r) malloc(.param .b64 n);",
        ".const .b8 table[2] = {1, 2};",
        ".const .b8 table[2];",
        ".file 1 \"dir\" \"a.cu\" .file 2 \"b.cu\", 5, 6",
        ".extern .func (.param .b32 r) cudaLaunchDeviceV2(.param .b64 p);",
        ".extern .entry elsewhere();",
        ".tex .u64 texture;",
        ".entry c(.param .u64 .ptr .const .align 4 table) {}",
        ".func c(.param .u64 .ptr.const table) {}",
        ".func f() { .global .u32 count; }",
        // ptxas takes these with no semicolon.
        ".func declared()",
        ".entry declared()",
        ".extern .func (.param .b64 r) malloc(.param .b64 n)",
    ] {
        assert_eq!(overlapping(&format!("{statement}\n.entry k {{}}")), ["k"], "{statement}");
    }
}

#[test]
fn a_kernel_overlaps_with_a_constant_that_has_no_value_and_with_a_global_of_its_own() {
    let body = ".global .u32 count; ld.const.u32 %r, [gain]; st.global.u32 [count], %r;";
    assert_eq!(overlapping(&format!(".const .u32 gain; .entry k {{ {REGISTERS} {body} }}")), ["k"]);
}

#[test]
fn only_a_module_that_is_wholly_understood_is_rewritten() {
    for statement in ["#include \"more.ptx\"", ".func f() {", ".novel 3;"] {
        assert!(overlapping(&format!("{statement}\n.entry k {{}}")).is_empty(), "{statement}");
    }
    assert_eq!(with_overlap(&format!("{HEADER} .func f() {{}}")), None);
    assert_eq!(with_overlap(".entry k {}"), None);
}

#[test]
fn only_the_kernels_that_reach_an_unfit_statement_are_left_alone() {
    for statement in UNFIT {
        let module = format!(
            ".extern .func elsewhere();
             .entry direct {{ {REGISTERS} {statement} }}
             .func inner() {{ {REGISTERS} call inner; {statement} }}
             .func outer() {{ call inner; }}
             .entry calling {{ call outer; }}
             .entry fit {{ ret; }}"
        );
        assert_eq!(overlapping(&module), ["fit"], "{statement}");
    }
}

#[test]
fn a_kernel_that_the_device_may_launch_keeps_its_parameters() {
    let module = ".entry named {} .entry listed {} .global .u64 table = listed;
        .entry parent { .reg .b64 %a; mov.u64 %a, named; }";
    assert_eq!(overlapping(module), ["parent"]);
}

#[test]
fn only_kernels_that_got_their_wait_are_named() {
    assert_eq!(
        overlapping(".entry declared(); .func f() {} .entry a {} .entry b() {}"),
        ["a", "b"]
    );
}

#[test]
fn a_declaration_with_no_semicolon_does_not_take_the_next_kernels_body() {
    let ptx = format!("{HEADER} .entry declared(.param .u64 p) .entry k(.param .u32 n) {{}}");
    assert_mock_reads("no semicolon", &ptx, &[Signature::new("k", &[4], Block::Any)]);
}

#[test]
fn code_that_may_count_on_lockstep_keeps_its_target() {
    let on = |target| {
        with_overlap(&format!(
            ".version 7.0 .target {target} .entry k {{ {REGISTERS} st.volatile.shared.f32 [%a], %f; }}"
        ))
    };
    assert!(on("sm_62").is_none() && on("sm_70").is_some());
}

#[test]
fn each_compilers_output_gets_a_prologue_in_each_kernel() {
    for (file, ptx, kernels) in samples::ptx() {
        let rewritten = with_overlap(ptx).expect(file);
        let mut extended = kernels.clone();
        extended.iter_mut().for_each(|kernel| kernel.parameters.push(24));
        assert_mock_reads(file, &rewritten, &extended);
        assert_eq!(rewritten.matches(&*PROLOGUE).count(), kernels.len(), "{file}");
        let expected = ptx.replace(".global.nc", ".global").replace(".version 7.8", ".version 8.0");
        assert_eq!(without_additions(&rewritten), expected, "{file}");
        assert_eq!(with_overlap(&rewritten), None, "{file}");
    }
}

#[test]
fn generated_modules_change_in_exactly_the_expected_places() {
    const BLANKS: &[&str] = &[" ", "\r\n", "/* ldu.f32 { é */", "// .entry e { ld.global.nc\n"];
    // Each head, and what it becomes. `#` stands for the hidden parameter, and `N` for a number.
    const HEADS: &[(&str, &str)] = &[
        (
            ".visible .entry kN(.param .b8 p[4]) .maxntid 8, 4",
            ".visible .entry kN(.param .b8 p[4], #) .maxntid 8, 4",
        ),
        (".entry kN .pragma \"nounroll\";", ".entry kN(#) .pragma \"nounroll\";"),
        (".entry kN(); .entry kN()", ".entry kN(#); .entry kN(#)"),
        (".entry declared(); .func fN()", ".entry declared(); .func fN()"),
        (
            ".weak .func (.param .b32 r) fN(.param .b64 p)",
            ".weak .func (.param .b32 r) fN(.param .b64 p)",
        ),
    ];
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let mut before = format!("{HEADER} .entry first {{}}");
        let mut after = format!("{HEADER} .entry first({HINTS}) {{{}}}", *PROLOGUE);
        let mut fit = true;
        let mut push = |rng: &mut Rng, old: &str, new: &str| {
            let blank = rng.choice(BLANKS).unwrap();
            before.extend([blank, old]);
            after.extend([blank, new]);
        };
        for number in 0..rng.u32(1..5) {
            let (head, new_head) = rng.choice(HEADS).unwrap();
            let head = head.replace('N', &number.to_string());
            let new_head = new_head.replace('N', &number.to_string()).replace('#', HINTS);
            let prologue = if head.contains(".func") { "" } else { &*PROLOGUE };
            push(&mut rng, &format!("{head} {{"), &format!("{new_head} {{{prologue}"));
            push(&mut rng, REGISTERS, REGISTERS);
            for _ in 0..rng.u32(..8) {
                if rng.u32(..30) == 0 {
                    let unfit = rng.choice(NEED_THEIR_TARGET).unwrap();
                    push(&mut rng, unfit, unfit);
                    fit = false;
                }
                let (old, new) = rng.choice(STATEMENTS).unwrap();
                push(&mut rng, old, new);
            }
            push(&mut rng, "}", "}");
        }
        assert_eq!(with_overlap(&before), fit.then_some(after), "seed {seed}: {before}");
    }
}

#[test]
fn damaged_output_is_left_alone_or_keeps_all_of_its_other_text() {
    const SCRAPS: &[&str] = &["", "{", "}", ";", "\"", "/*", "//", "é", "@", ":", " .loc ", ".nc"];
    let others = |ptx: &str| {
        let ptx = without_additions(ptx).replace(".nc", "");
        let after_target = ptx.split_once(".address_size").map_or("", |(_, after)| after);
        // A kernel with no parameters may gain a pair of parentheses.
        after_target.replace(['(', ')'], "")
    };
    let (samples, mut rewritten) = (samples::ptx(), 0);
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let mut ptx = samples[rng.usize(..samples.len())].1.to_owned();
        let start = rng.usize(..ptx.len());
        let end = ptx.len().min(start + rng.usize(..40));
        if ptx.get(start..end).is_some() {
            ptx.replace_range(start..end, rng.choice(SCRAPS).unwrap());
        }
        if let Some(output) = with_overlap(&ptx) {
            assert!(others(&output) == others(&ptx), "seed {seed}");
            rewritten += 1;
        }
    }
    assert!((30..290).contains(&rewritten), "{rewritten} of 300 were rewritten");
}

#[test]
fn a_huge_kernel_is_rewritten() {
    let body = "{ ldu.f32 %f, [%a]; }".repeat(50_000);
    let rewritten = with_overlap(&format!("{HEADER} .entry k {{ {REGISTERS} {body} }}")).unwrap();
    assert_eq!(rewritten.matches(" ld.f32").count(), 50_000);
}
