//! Generates text with GPT-2, on a grid of pipeline stages and tensor-parallel ranks.

mod bridge;
mod model;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use elastic_buffer::{ErrorKind, Grid, Group, Job, Recovery, Rendezvous, Spare, UniqueId};
use lexopt::prelude::*;
use tokenizers::Tokenizer;

use crate::bridge::Bridge;
use crate::model::{Config, Stage};

const USAGE: &str =
    "usage: candle-gpt2 [--stages N] [--tokens N] [--model FOLDER] [--progress] PROMPT";
const DISTILGPT2: &str = "https://huggingface.co/distilbert/distilgpt2/resolve/main";
const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

struct Options {
    stages: usize,
    tokens: usize,
    model: Option<PathBuf>,
    progress: bool,
    prompt: String,
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    // In one write, so that the lines of several ranks do not mix.
    let line = format!("error: {error:#}\n");
    eprint!("{line}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let options = options().map_err(|error| anyhow!("{error}\n{USAGE}"))?;
    let Some(Options { stages, tokens, model, progress, prompt }) = options else {
        return Ok(writeln!(io::stdout(), "{USAGE}")?);
    };
    let (all, place) = match Spare::from_env()? {
        None => (join()?, None),
        Some(spare) => {
            let (bridge, mut place) = Bridge::of_spare(&spare)?;
            let groups = place.take_grid().context("the job has no grid")?;
            (place.group, Some((groups, bridge, place.recovered.steps.unwrap_or(0) as usize)))
        }
    };
    let (job, ranks) = (all.job(), all.num_ranks());
    ensure!(ranks.is_multiple_of(stages), "{ranks} ranks do not divide into {stages} stages");

    // Every rank makes the same checks. If one fails alone, the others learn that it has gone.
    let folder = model.map_or_else(download, Ok)?;
    let [config, tokenizer, weights] = FILES.map(|name| folder.join(name));
    for file in [&config, &tokenizer, &weights] {
        ensure!(file.is_file(), "there is no file {}", file.display());
    }
    let config: Config = serde_json::from_slice(&fs::read(config)?).context("bad config.json")?;
    check(&config, stages, ranks / stages)?;
    let tokenizer =
        Tokenizer::from_file(tokenizer).map_err(Error::msg).context("bad tokenizer.json")?;
    let mut text = tokenizer.encode(prompt, false).map_err(Error::msg)?.get_ids().to_vec();
    let (prompt_len, context) = (text.len(), config.n_positions);
    ensure!(prompt_len > 0, "the prompt is empty");
    ensure!(
        prompt_len.saturating_add(tokens) <= context,
        "the prompt's {prompt_len} tokens and {tokens} more exceed the context of {context}"
    );
    ensure!(
        text.iter().all(|&token| (token as usize) < config.vocab_size),
        "tokenizer.json gives tokens that the model does not have"
    );

    let (groups, bridge, mut len) = match place {
        Some(place) => place,
        None => {
            let groups = all.grid(Grid::new().tensor(ranks / stages).pipeline(stages))?;
            let max_bytes = config.n_embd.saturating_mul((prompt_len + tokens) * size_of::<f32>());
            let bridge = Bridge::new(&all, &groups, max_bytes)?;
            (groups, bridge, prompt_len)
        }
    };
    let mut stage =
        Stage::load(&weights, &config, &groups, &bridge).context("cannot load the model")?;

    // `len` is the length of the text that all ranks go on from.
    while len < prompt_len + tokens {
        match step(&mut stage, &bridge, &mut text, len) {
            Ok(token) if Some(token) == config.eos_token_id => break,
            Ok(token) => {
                text.push(token);
                len += 1;
            }
            Err(error) if bridge.has_failed() => len = recover(&job, &mut stage, len, error)?,
            Err(error) => return Err(error),
        }
        if progress && all.is_first() {
            note(format!("{} tokens", len - prompt_len));
        }
    }
    if all.is_first() {
        let words = tokenizer.decode(&text, false).map_err(Error::msg)?;
        writeln!(io::stdout(), "{:?}\n{words}", &text[prompt_len..])?;
    }
    Ok(())
}

/// The next token after the first `len` of the text. After a recovery, spares first get that text.
fn step(stage: &mut Stage, bridge: &Bridge, text: &mut Vec<u32>, len: usize) -> Result<u32> {
    if stage.is_fresh() {
        bridge.share(text)?;
        text.truncate(len);
    }
    stage.next_token(text)
}

/// Has spares replace the lost ranks, and gives the length of the text that all ranks have.
fn recover(job: &Job, stage: &mut Stage, len: usize, error: Error) -> Result<usize> {
    let recovery = Recovery::new().discard_messages().completed_steps(len as u64);
    let recovered = job.recover(&recovery.wait_for_spares(Duration::from_secs(30)))?;
    ensure!(recovered.vacant.is_empty() && !recovered.joined.is_empty(), error);
    note(format!("rank {} goes on with spares as ranks {:?}", job.rank(), recovered.joined));
    stage.forget(); // a spare's KV cache is empty, and only all ranks together can fill it
    Ok(recovered.steps.unwrap_or(0) as usize)
}

/// Parses the command line. It returns `None` for `--help`.
fn options() -> Result<Option<Options>> {
    let (mut stages, mut tokens, mut model, mut prompt) = (1, 12, None, None);
    let mut progress = false;
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("stages") => stages = parser.value()?.parse()?,
            Long("tokens") => tokens = parser.value()?.parse()?,
            Long("model") => model = Some(parser.value()?.into()),
            Long("progress") => progress = true,
            Long("help") | Short('h') => return Ok(None),
            Value(text) if prompt.is_none() => prompt = Some(text.string()?),
            _ => bail!(argument.unexpected()),
        }
    }
    Ok(Some(Options {
        stages,
        tokens,
        model,
        progress,
        prompt: prompt.context("there is no prompt")?,
    }))
}

/// The launcher's job, or without one a job of this process alone.
fn join() -> Result<Group> {
    let rendezvous = match Rendezvous::from_env() {
        Err(error) if matches!(error.kind(), ErrorKind::NoLauncher) => {
            Rendezvous::unique_id(0, 1, &UniqueId::new()?)
        }
        found => found?,
    };
    // One host may finish its download long before another.
    Ok(rendezvous.timeout(Duration::from_secs(15 * 60)).join()?)
}

fn check(config: &Config, stages: usize, ranks: usize) -> Result<()> {
    let Config { n_layer, n_head, n_embd, activation_function, .. } = config;
    ensure!(activation_function == "gelu_new", "GPT-2 uses gelu_new, not {activation_function}");
    ensure!(n_embd.is_multiple_of(*n_head) && *n_embd > 0, "{n_head} heads cannot fill {n_embd}");
    ensure!(n_layer.is_multiple_of(stages), "{n_layer} layers do not divide into {stages} stages");
    ensure!(n_head.is_multiple_of(ranks), "{n_head} heads do not divide among {ranks} ranks");
    Ok(())
}

/// The folder of distilgpt2 in the user's cache. Whichever rank gets the lock first fills it.
fn download() -> Result<PathBuf> {
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = cache.context("there is no home folder: give --model")?.join("candle-gpt2");
    let lock = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("lock")));
    let lock = lock.with_context(|| format!("cannot write to {}", folder.display()))?;
    lock.lock()?;
    for name in FILES.into_iter().filter(|name| !folder.join(name).exists()) {
        fetch(&format!("{DISTILGPT2}/{name}"), &folder.join(name))?;
    }
    Ok(folder)
}

fn fetch(url: &str, file: &Path) -> Result<()> {
    note(format!("downloading {url}"));
    let partial = file.with_extension("partial");
    let status = Command::new("curl")
        .args(["--fail", "--location", "--silent", "--show-error", "--retry", "2"])
        .args(["--connect-timeout", "30", "--speed-time", "300", url, "--output"])
        .arg(&partial)
        .status()
        .context("cannot run curl: install it, or give --model")?;
    ensure!(status.success(), "cannot download {url}: try again, or give --model");
    Ok(fs::rename(partial, file)?)
}

/// Prints a line to the stderr that all ranks share, in one write, so that their lines do not mix.
fn note(mut line: String) {
    line.push('\n');
    eprint!("{line}");
}
