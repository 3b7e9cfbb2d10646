//! Downloading a model's files into the cache that the Hugging Face hub's clients share.
//!
//! hf-hub gives the addresses, the token and the cache. Its own download expects the file's commit
//! in the answer to a ranged GET, and some mirrors give that only for a HEAD.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context as _, Result, bail, ensure};
use hf_hub::api::sync::{Api, ApiBuilder};
use hf_hub::{Cache, Repo, RepoType};
use indicatif::ProgressBar;
use tempfile::NamedTempFile;
use ureq::{Agent, AgentBuilder, RedirectAuthHeaders, Response};

use crate::files::{Files, is_plain_name};

/// How long to wait for a connection, or for more of a file. A mirror may fetch it all first.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const READ_TIMEOUT: Duration = Duration::from_secs(300);

/// One model on the hub.
#[derive(Debug)]
pub(crate) struct Hub {
    model: String,
    api: Api,
    cache: Cache,
    agent: Agent,
}

impl Hub {
    pub(crate) fn new(model: &str) -> Result<Self> {
        ensure!(
            model.split('/').count() <= 2 && model.split('/').all(is_plain_name),
            "there is no folder {model:?}, and a model on the hub is named like OWNER/NAME"
        );
        let agent = AgentBuilder::new()
            .try_proxy_from_env(true)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(CONNECT_TIMEOUT)
            .timeout_read(READ_TIMEOUT)
            .build();
        let api = ApiBuilder::from_env().build()?;
        Ok(Self { model: model.to_owned(), api, cache: Cache::from_env(), agent })
    }

    /// Puts the file `name` in the cache, whole or not at all. `None` if the hub has no such file.
    fn download(&self, name: &str) -> Result<Option<PathBuf>> {
        let Some(commit) = self.commit()? else { return Ok(None) };
        let Some(response) = self.request("GET", &commit, name)? else { return Ok(None) };
        let folder = self.folder().join("snapshots").join(&commit);
        let mut file = fs::create_dir_all(&folder)
            .and_then(|()| NamedTempFile::new_in(&folder))
            .with_context(|| format!("cannot write to {}", folder.display()))?;

        eprintln!("Downloading {name}");
        let size = response.header("content-length").and_then(|size| size.parse().ok());
        let progress = size.map_or_else(ProgressBar::hidden, ProgressBar::new);
        io::copy(&mut progress.wrap_read(response.into_reader()), &mut file)
            .with_context(|| format!("the download of {name} broke off"))?;
        let path = folder.join(name);
        file.persist(&path)?;
        self.cache.model(self.model.clone()).create_ref(&commit)?;
        Ok(Some(path))
    }

    /// The commit of the files in the cache, so that others match them, or else the hub's latest.
    fn commit(&self) -> Result<Option<String>> {
        if let Ok(commit) = fs::read_to_string(self.folder().join("refs/main")) {
            return Ok(Some(commit));
        }
        let Some(response) = self.request("HEAD", "main", "config.json")? else { return Ok(None) };
        match response.header("x-repo-commit") {
            Some(commit) if commit.chars().all(|c| c.is_ascii_hexdigit()) => {
                Ok(Some(commit.into()))
            }
            _ => bail!("{} did not answer as the hub does, with a commit", response.get_url()),
        }
    }

    fn folder(&self) -> PathBuf {
        self.cache.path().join(Repo::model(self.model.clone()).folder_name())
    }

    fn request(&self, method: &str, revision: &str, name: &str) -> Result<Option<Response>> {
        let model = &self.model;
        let repo = Repo::with_revision(model.clone(), RepoType::Model, revision.to_owned());
        let mut request = self.agent.request(method, &self.api.repo(repo).url(name));
        if let Some(token) = self.cache.token() {
            request = request.set("authorization", &format!("Bearer {token}"));
        }
        match request.call() {
            Ok(response) => Ok(Some(response)),
            Err(ureq::Error::Status(404, _)) => Ok(None),
            Err(ureq::Error::Status(status @ (401 | 403), _)) => bail!(
                "there is no folder {model}, and the hub refuses that model (HTTP {status}): \
                 check the name, or if it is gated or private, run `hf auth login`"
            ),
            Err(error) => bail!(
                "cannot download {name} of {model}: check the network, or give --model a folder \
                 ({error})"
            ),
        }
    }
}

impl Files for Hub {
    /// Any that is in the cache comes before a download, so that a cached model needs no network.
    fn first_of<'a>(&self, names: &[&'a str]) -> Result<(&'a str, PathBuf)> {
        let cache = self.cache.model(self.model.clone());
        if let Some(found) = names.iter().find_map(|&name| Some((name, cache.get(name)?))) {
            return Ok(found);
        }
        for &name in names {
            if let Some(path) = self.download(name)? {
                return Ok((name, path));
            }
        }
        let (model, wanted) = (&self.model, names.join(" or "));
        bail!("there is no folder {model}, and the hub has no {wanted} for a model of that name")
    }
}
