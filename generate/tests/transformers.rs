//! The decoder against transformers in fp32, on a seeded checkpoint that transformers writes.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use decoder::Config;
use generate::{Checkpoint, Completion};
use serde::Deserialize;
use stream_core::Runtime;

const TOKENS: usize = 128;
/// How far a logit may be from transformers', whose sums are in another order. The best logits are
/// near 4.
const TOLERANCE: f32 = 1e-3;

/// What reference.py writes.
#[derive(Deserialize)]
struct Reference {
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    logits: Vec<f32>,
    leads: Vec<f32>,
}

#[test]
#[ignore = "needs a GPU and transformers: cargo xtask test-gpu"]
fn all_128_greedy_tokens_match() -> Result<()> {
    let runtime = Runtime::cuda()?;
    runtime.set_checking(true);

    let folder = tempfile::tempdir()?;
    let mut python = Command::new("python3");
    python.args(["-c", include_str!("reference.py")]).arg(folder.path());
    let status = python.status().context("python3 did not start")?;
    ensure!(status.success(), "reference.py failed: {status}");
    let reference: Reference =
        serde_json::from_slice(&fs::read(folder.path().join("reference.json"))?)?;
    let distinct = reference.tokens.iter().collect::<HashSet<_>>().len();
    assert!(distinct > TOKENS / 2, "only {distinct} distinct tokens would prove little");

    let checkpoint = Checkpoint::in_folder(folder.path())?;
    assert_eq!(*checkpoint.config(), Config::SMOLLM2_135M);
    let stream = runtime.device(0)?.stream()?;
    let (decoder, rounded) = checkpoint.load(&stream)?;
    assert_eq!(rounded, 0);

    let mut completion = Completion::new(&decoder, &stream, &reference.prompt, TOKENS as u32)?;
    let mut largest_error = 0.0f32;
    for index in 0..TOKENS {
        let (ours, theirs) =
            (completion.next().context("it ended early")??, reference.tokens[index]);
        let logits = completion.logits()?;
        let error = (logits[theirs as usize] - reference.logits[index]).abs();
        assert!(
            ours == theirs && error < TOLERANCE,
            "token {index}: we pick {ours}, and transformers picks {theirs}. Ours leads theirs \
             by {} here, theirs leads its runner-up by {} there, and its logits differ by {error}",
            logits[ours as usize] - logits[theirs as usize],
            reference.leads[index],
        );
        largest_error = largest_error.max(error);
    }
    let least_lead = reference.leads.into_iter().fold(f32::INFINITY, f32::min);
    println!("{distinct} distinct tokens; least lead {least_lead}; largest error {largest_error}");
    runtime.assert_clean();
    Ok(())
}
