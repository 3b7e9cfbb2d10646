//! The program, on small checkpoints that each test writes. None of it needs a network.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs;
use std::io::{BufRead as _, BufReader, Write as _};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use decoder::{Config, Weights};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

/// The test model follows each token with the next in this list. Two of them make up an "é".
const TOKENS: [&str; 8] = ["a", "b", "c", "<0xC3>", "<0xA9>", "d", "e", "f"];
const CONTEXT: usize = 16;

/// A checkpoint to change, then write.
struct Model {
    config: Value,
    /// The shape and values of each.
    tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    dtype: Dtype,
    shards: usize,
}

impl Model {
    /// Its layer adds nothing, each token's vector is an axis, and its output shifts the axes.
    fn new() -> Self {
        let config = json!({
            "model_type": "llama", "vocab_size": 8, "num_hidden_layers": 1, "hidden_size": 8,
            "intermediate_size": 16, "num_attention_heads": 1, "max_position_embeddings": CONTEXT,
        });
        let shape = Config {
            vocabulary: 8,
            layers: 1,
            hidden_size: 8,
            intermediate_size: 16,
            heads: 1,
            kv_heads: 1,
            ..Config::TINY
        };
        let mut tensors = BTreeMap::new();
        let Ok(_) = Weights::load(&shape, |name, shape| {
            let is_one = |index: usize| match name {
                "model.embed_tokens.weight" => index / 8 == index % 8,
                "lm_head.weight" => index / 8 == (index + 1) % 8,
                _ => shape.len() == 1,
            };
            let values = (0..shape.iter().product()).map(is_one).map(f32::from).collect();
            Ok::<_, Infallible>(tensors.insert(name.to_owned(), (shape.to_vec(), values)))
        });
        Self { config, tensors, dtype: Dtype::BF16, shards: 1 }
    }

    fn with(mut self, field: &str, value: Value) -> Self {
        self.config[field] = value;
        self
    }

    fn write(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        self.write_to(folder.path());
        folder
    }

    fn write_to(&self, folder: &Path) {
        let write = |name, json: &Value| fs::write(folder.join(name), json.to_string()).unwrap();
        write("config.json", &self.config);
        let vocab: BTreeMap<_, _> = TOKENS.into_iter().zip(0..).collect();
        let model = json!({ "type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true });
        let decoders = json!([{ "type": "ByteFallback" }, { "type": "Fuse" }]);
        let decoder = json!({ "type": "Sequence", "decoders": decoders });
        write("tokenizer.json", &json!({ "model": model, "decoder": decoder }));

        let encode = |&value: &f32| match self.dtype {
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F32 => value.to_le_bytes().to_vec(),
            _ => vec![value as u8],
        };
        let mut weight_map = BTreeMap::new();
        for shard in 0..self.shards {
            let file = match self.shards {
                1 => "model.safetensors".to_owned(),
                _ => format!("model-{shard}.safetensors"),
            };
            let tensors = self.tensors.iter().skip(shard).step_by(self.shards);
            let bytes: Vec<Vec<u8>> = tensors
                .clone()
                .map(|(_, (_, values))| values.iter().flat_map(encode).collect())
                .collect();
            let views = tensors.zip(&bytes).map(|((name, (shape, _)), bytes)| {
                weight_map.insert(name, file.clone());
                (name, TensorView::new(self.dtype, shape.clone(), bytes).unwrap())
            });
            safetensors::serialize_to_file(views, None, &folder.join(&file)).unwrap();
        }
        if self.shards > 1 {
            write("model.safetensors.index.json", &json!({ "weight_map": weight_map }));
        }
    }
}

/// The program on the mock, with an empty cache and a closed port for a hub.
struct Run {
    command: Command,
    home: TempDir,
}

impl Run {
    fn new(model: &(impl AsRef<Path> + ?Sized)) -> Self {
        let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let home = tempfile::tempdir().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
        command.env("HF_HOME", home.path()).env("HF_ENDPOINT", format!("http://{closed}"));
        for proxy in ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"] {
            command.env_remove(proxy).env_remove(proxy.to_lowercase());
        }
        command.args(["--backend", "mock", "--tokens", "5", "--model"]).arg(model.as_ref());
        Self { command, home }
    }

    /// Its stdout and stderr.
    #[track_caller]
    fn exits_with(&mut self, code: i32, args: &[&str]) -> (String, String) {
        let output = self.command.args(args).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{stderr}");
        (String::from_utf8(output.stdout).unwrap(), stderr)
    }

    #[track_caller]
    fn succeeds(&mut self, args: &[&str]) -> (String, String) {
        self.exits_with(0, args)
    }

    #[track_caller]
    fn fails(&mut self, prompt: &str, expected: &str) {
        let (stdout, stderr) = self.exits_with(1, &[prompt]);
        assert_eq!(stdout, "");
        let last = stderr.lines().last().unwrap();
        assert!(last.starts_with("error: ") && last.contains(expected), "{stderr}");
    }

    /// Uses a local hub, whose raw answer to a request for a file is `answer` of the file's name.
    fn with_hub(&mut self, answer: impl Fn(&str) -> Vec<u8> + Send + 'static) -> &mut Self {
        let hub = TcpListener::bind("127.0.0.1:0").unwrap();
        self.command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
        std::thread::spawn(move || {
            for mut client in hub.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map(Result::unwrap);
                let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let path = request[0].split(' ').nth(1).unwrap();
                // After a HEAD, the client may hang up before the body.
                _ = client.write_all(&answer(path.rsplit('/').next().unwrap()));
            }
        });
        self
    }

    /// Where the hub's clients keep the files of `owner/name`.
    fn cached_snapshot(&self) -> PathBuf {
        let repo = self.home.path().join("hub/models--owner--name");
        let snapshot = repo.join("snapshots/0123");
        fs::create_dir_all(&snapshot).unwrap();
        fs::create_dir(repo.join("refs")).unwrap();
        fs::write(repo.join("refs/main"), "0123").unwrap();
        snapshot
    }
}

fn response(status: &str, body: &[u8]) -> Vec<u8> {
    let headers =
        format!("Connection: close\r\nX-Repo-Commit: 0123\r\nContent-Length: {}", body.len());
    [format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n").as_bytes(), body].concat()
}

#[test]
fn text_goes_to_stdout_in_whole_characters_and_progress_to_stderr() {
    let (stdout, stderr) = Run::new(&Model::new().write()).succeeds(&["--backend", "MoCk", "fa"]);
    assert_eq!(stdout, "bcéd\n");
    assert!(stderr.contains("Backend: mock") && stderr.contains("5 tokens in"), "{stderr}");
}

#[test]
fn every_supported_type_loads_whole_or_sharded() {
    for dtype in [Dtype::BF16, Dtype::F16, Dtype::F32] {
        for shards in [1, 3] {
            let model = Model { dtype, shards, ..Model::new() };
            let (stdout, stderr) = Run::new(&model.write()).succeeds(&["a"]);
            assert_eq!(stdout, "bcéd\n");
            assert!(!stderr.contains("Rounded"), "{stderr}");
        }
    }
}

#[test]
fn rounding_to_bf16_is_reported() {
    for dtype in [Dtype::F16, Dtype::F32] {
        let mut model = Model { dtype, ..Model::new() };
        model.tensors.get_mut("model.norm.weight").unwrap().1[..3].fill(1.001);
        let (_, stderr) = Run::new(&model.write()).succeeds(&["a"]);
        assert!(stderr.contains("Rounded 3 weights to bf16"), "{stderr}");
    }
}

#[test]
fn tied_embeddings_need_no_output_tensor() {
    let mut model = Model::new();
    model.tensors.remove("lm_head.weight");
    Run::new(&model.write()).fails("a", "has no tensor lm_head.weight");
    let tied = model.with("tie_word_embeddings", json!(true));
    assert_eq!(Run::new(&tied.write()).succeeds(&["b"]).0, "bbbbb\n");
}

#[test]
fn an_end_token_stops_the_text() {
    for end in [json!(2), json!([7, 2])] {
        let model = Model::new().with("eos_token_id", end);
        let (stdout, stderr) = Run::new(&model.write()).succeeds(&["a"]);
        assert_eq!(stdout, "b\n");
        assert!(stderr.contains("the model ended the text"), "{stderr}");
    }
}

#[test]
fn a_full_context_stops_the_text_and_a_longer_prompt_is_refused() {
    let folder = Model::new().write();
    let (stdout, stderr) =
        Run::new(&folder).succeeds(&["--tokens", "4294967295", &"a".repeat(CONTEXT)]);
    assert_eq!(stdout, "b\n");
    assert!(stderr.contains("the model's context is full"), "{stderr}");
    Run::new(&folder)
        .fails(&"a".repeat(CONTEXT + 1), "has 17 tokens, and the model's context holds 16");
}

#[test]
fn a_prompt_with_no_tokens_or_foreign_ones_is_refused() {
    let folder = Model::new().write();
    Run::new(&folder).fails("", "the prompt is empty");
    // This tokenizer drops what it does not know.
    Run::new(&folder).fails("z", "the prompt is empty");
    Run::new(&Model::new().with("vocab_size", json!(4)).write())
        .fails("f", "the tokenizer does not fit the model");
}

#[test]
fn a_missing_folder_is_named() {
    let folder = Model::new().write();
    Run::new(&folder.path().join("absent")).fails("a", "there is no folder");
    Run::new(&folder.path().join("config.json")).fails("a", "is a file; name the folder");
}

#[test]
fn a_missing_or_cut_off_file_is_named() {
    for (shards, name) in [
        (1, "config.json"),
        (1, "tokenizer.json"),
        (1, "model.safetensors"),
        (2, "model.safetensors.index.json"),
        (2, "model-1.safetensors"),
    ] {
        let folder = Model { shards, ..Model::new() }.write();
        let path = folder.path().join(name);
        let bytes = fs::read(&path).unwrap();
        for length in [bytes.len() - 1, 20, 0] {
            fs::write(&path, &bytes[..length]).unwrap();
            Run::new(&folder).fails("a", &format!("{name} is cut off or damaged"));
        }
        fs::remove_file(path).unwrap();
        let (_, stderr) = Run::new(&folder).exits_with(1, &["a"]);
        assert!(stderr.contains("has no ") && stderr.contains(name), "{stderr}");
    }
}

#[test]
fn an_unsupported_config_is_refused_by_name() {
    for (field, value, expected) in [
        ("model_type", json!("gpt2"), r#"model_type is "gpt2""#),
        ("hidden_act", json!("gelu"), r#"hidden_act is "gelu""#),
        ("attention_bias", json!(true), "attention_bias, and biases are not supported"),
        ("mlp_bias", json!(true), "mlp_bias, and biases are not supported"),
        ("rope_scaling", json!({ "type": "linear" }), r#"rope scaling of type "linear""#),
        ("rope_scaling", json!({ "rope_type": "llama3" }), r#"rope scaling of type "llama3""#),
        ("rope_parameters", json!({ "rope_type": "yarn" }), r#"rope scaling of type "yarn""#),
        ("quantization_config", json!({ "bits": 4 }), "quantized weights are not supported"),
        ("head_dim", json!(12), "head size must be a multiple of 8"),
        ("num_attention_heads", json!(0), "number of heads must be from 1"),
        ("eos_token_id", json!("end"), "eos_token_id must be a token or a list"),
        ("intermediate_size", json!(24), "[16, 8], and config.json calls for [24, 8]"),
        ("num_hidden_layers", json!(2), "has no tensor model.layers.1."),
    ] {
        Run::new(&Model::new().with(field, value).write()).fails("a", expected);
    }
}

#[test]
fn an_unsupported_tensor_is_refused_by_name() {
    Run::new(&Model { dtype: Dtype::I8, ..Model::new() }.write())
        .fails("a", "is I8, and only BF16, F16 and F32 are supported");
    let mut model = Model::new();
    model.tensors.insert("model.layers.0.self_attn.q_proj.bias".into(), (vec![8], vec![1.0; 8]));
    Run::new(&model.write()).fails("a", "q_proj.bias, and biases are not supported");
}

#[test]
fn an_index_cannot_name_a_file_outside_the_checkpoint() {
    let folder = Model { shards: 2, ..Model::new() }.write();
    let index = json!({ "weight_map": { "lm_head.weight": "../model.safetensors" } });
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    Run::new(&folder).fails("a", "not a plain file name");
}

#[test]
fn with_no_network_only_a_cached_model_runs() {
    Run::new("owner/name")
        .fails("a", "cannot download config.json of owner/name: check the network");
    for shards in [1, 2] {
        let mut run = Run::new("owner/name");
        Model { shards, ..Model::new() }.write_to(&run.cached_snapshot());
        assert_eq!(run.succeeds(&["a"]).0, "bcéd\n");
    }
}

#[test]
fn a_model_that_the_hub_lacks_or_refuses_is_named() {
    for (status, expected) in [
        ("404 Not Found", "no folder owner/name, and the hub has no config.json"),
        ("401 Unauthorized", "the hub refuses that model (HTTP 401)"),
    ] {
        Run::new("owner/name").with_hub(move |_| response(status, b"")).fails("a", expected);
    }
}

#[test]
fn a_download_is_cached_only_if_it_is_whole() {
    let folder = Model { shards: 2, ..Model::new() }.write();
    let serve = |cut_off: &'static str| {
        let folder = folder.path().to_owned();
        move |name: &str| {
            let Ok(file) = fs::read(folder.join(name)) else {
                return response("404 Not Found", b"");
            };
            let mut answer = response("200 OK", &file);
            answer.truncate(answer.len() - usize::from(name == cut_off));
            answer
        }
    };
    let mut first = Run::new("owner/name");
    first.with_hub(serve("model-1.safetensors"));
    first.fails("a", "the download of model-1.safetensors broke off");

    let again = || {
        let mut run = Run::new("owner/name");
        run.command.env("HF_HOME", first.home.path());
        run
    };
    let (stdout, stderr) = again().with_hub(serve("")).succeeds(&["a"]);
    assert_eq!(stdout, "bcéd\n");
    assert_eq!(stderr.matches("Downloading").count(), 1, "{stderr}");
    assert_eq!(again().succeeds(&["a"]).0, "bcéd\n");
}
