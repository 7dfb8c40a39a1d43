//! `dsas eval`: answer and evidence quality on labelled questions, mode beside mode.

mod charts;
mod measures;
mod plan;
mod report;
mod summary;
mod trial;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dsas_method::focus::Profile;
use dsas_pipeline::{FOCUS_UNAVAILABLE, LazyScorer, Mode};

use crate::client::local::LocalServer;
use crate::client::{ApiError, Client};
use crate::config::model::ModelArgs;
use crate::config::profiles;
use crate::datasets::questions::{self, Question};
use crate::datasets::result_cache::{self, ResultCache};
use crate::text;
use measures::Judged;
use plan::{Study, Variant};
use trial::Outcome;

/// Questions past the limit, whose documents fill the studies that need more.
const DISTRACTOR_SOURCE_COUNT: usize = 64;
/// With fewer questions, an interval says too little to change a default by.
const MIN_GAIN_QUESTIONS: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    /// Labelled questions: JSON Lines, or the official files of HotpotQA, 2WikiMultiHopQA, MuSiQue or LongBench
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// The modes to compare, separated by commas [default: all that the model has]
    #[arg(long, value_delimiter = ',', value_parser = crate::config::server::parse_mode)]
    modes: Vec<Mode>,
    /// Further studies for the report, separated by commas
    #[arg(long, value_delimiter = ',')]
    studies: Vec<Study>,
    /// Questions to take from the start of each file [default: all]
    #[arg(long)]
    limit: Option<std::num::NonZeroUsize>,
    /// Take the documents' titles away
    #[arg(long)]
    no_titles: bool,
    /// Ask each question as it stands and allow 256 tokens, instead of asking for a few words
    #[arg(long)]
    long_answers: bool,
    /// Let requests share the cache. The answers are the same and come sooner, but no times are reported
    #[arg(long)]
    warm: bool,
    /// Where each answer is written as it comes. A run asks only what is not there yet
    #[arg(long, short, default_value = "eval.jsonl")]
    output: PathBuf,
    /// The HTML report [default: beside the output]
    #[arg(long)]
    report: Option<PathBuf>,
    /// Print JSON Lines instead of a table
    #[arg(long)]
    json: bool,
    /// Write focus's gain into the --profile, which makes focus the default if the gain's whole interval is above 0;
    /// it needs 50 questions or more
    #[arg(long, requires = "profile")]
    record_gain: bool,
    #[command(flatten)]
    model: ModelArgs,
}

/// For each variant, its trials by set.
pub struct Results {
    sets: Vec<String>,
    all: Vec<(Variant, Vec<Vec<Judged>>)>,
    timed: bool,
}

impl Results {
    fn iter(&self) -> impl Iterator<Item = (&Variant, &[Vec<Judged>])> {
        self.all.iter().map(|(variant, sets)| (variant, &sets[..]))
    }

    fn of(&self, study: Study) -> impl Iterator<Item = (&Variant, &[Vec<Judged>])> {
        self.iter().filter(move |(variant, _)| variant.study == study)
    }

    /// The points of the studies that draw F1.
    fn swept(&self) -> impl Iterator<Item = (&Variant, &[Vec<Judged>])> {
        self.iter().filter(|(variant, _)| !variant.factor.is_empty())
    }

    /// The trials of mode `off` on the same documents, which a steered variant is paired with.
    fn baseline(&self, steered: &Variant) -> Option<&[Vec<Judged>]> {
        let mut peers = self.of(Study::Modes).chain(self.of(steered.study));
        let plain = peers.find(|(variant, _)| variant.mode == Mode::Off && variant.layout == steered.layout);
        plain.filter(|_| steered.mode != Mode::Off).map(|(_, sets)| sets)
    }
}

impl Args {
    fn limit(&self) -> usize {
        self.limit.map_or(usize::MAX, usize::from)
    }

    fn questions(&self, path: &std::path::Path) -> Result<Vec<Question>> {
        let mut questions = questions::load(path, Some(self.limit().saturating_add(DISTRACTOR_SOURCE_COUNT)))?;
        let rearranges = self.studies.iter().any(|study| matches!(study, Study::Count | Study::Position));
        for (number, question) in (1..).zip(&questions).take(self.limit()) {
            let location = format!("{}, question {number}", path.display());
            ensure!(
                !question.answers.is_empty(),
                "{location}: it has no answer to compare with: `answer` is missing or blank"
            );
            ensure!(
                !rearranges || question.supporting.is_some(),
                "{location}: these studies need its supporting documents marked"
            );
        }
        questions.iter_mut().filter(|_| self.no_titles).for_each(Question::remove_titles);
        Ok(questions)
    }

    fn check_enough(&self, questions: usize) -> Result<()> {
        ensure!(
            !self.record_gain || questions >= MIN_GAIN_QUESTIONS,
            "--record-gain needs {MIN_GAIN_QUESTIONS} questions or more, not {questions}"
        );
        Ok(())
    }

    fn modes(&self, has_focus: bool) -> Result<Vec<Mode>> {
        let is_selected =
            |mode: &Mode| self.modes.contains(mode) || self.modes.is_empty() && (has_focus || *mode != Mode::Focus);
        let modes: Vec<_> = Mode::ALL.into_iter().filter(is_selected).collect();
        ensure!(has_focus || !modes.contains(&Mode::Focus), "--modes has focus, but {FOCUS_UNAVAILABLE}");
        ensure!(
            !self.record_gain || modes.contains(&Mode::Off) && modes.contains(&Mode::Focus),
            "--record-gain needs the modes off and focus"
        );
        Ok(modes)
    }
}

pub async fn run(args: Args) -> Result<()> {
    let sets = args.files.iter().map(|path| args.questions(path)).collect::<Result<Vec<_>>>()?;
    let report = args.report.clone().unwrap_or_else(|| args.output.with_extension("html"));
    ensure!(report != args.output && !args.files.contains(&report), "the report would overwrite {}", report.display());
    args.check_enough(sets.iter().map(|set| set.len().min(args.limit())).sum())?;
    let mut cache = ResultCache::open(&args.output)?;
    let uses_scorer =
        args.modes.is_empty() || args.modes.contains(&Mode::Focus) || args.studies.contains(&Study::Rerank);
    let local = LocalServer::start(args.model.clone(), Some(if uses_scorer { Mode::Focus } else { Mode::Off })).await?;
    let variants = plan::variants(&args.modes(local.model.list_modes().contains(&Mode::Focus))?, &args.studies);
    let results = ask_all(&args, &local, &sets, variants, &mut cache).await?;

    let (rows, mut out) = (summary::rows(&results), std::io::stdout());
    if args.json {
        rows.iter().try_for_each(|row| writeln!(out, "{}", serde_json::json!(row)))?;
    } else {
        writeln!(out, "{}\n{}", text::printable(&summary::table(&rows)), summary::LEGEND)?;
    }
    let written = std::fs::write(&report, report::html(&local.model.identity.name, &rows, &results));
    written.map_err(|error| anyhow!("cannot write {}: {error}", report.display()))?;
    eprintln!("The answers are in {}, and the report in {}.", args.output.display(), report.display());

    if let Some((path, profile)) =
        args.model.profile.as_ref().zip(local.model.profile.as_deref()).filter(|_| args.record_gain)
    {
        let row = rows
            .iter()
            .rfind(|row| row.mode == Mode::Focus.name() && row.variation.is_none())
            .context("focus was run")?;
        args.check_enough(row.questions)?;
        let gain = row.f1_gain.filter(|gain| gain.mean > gain.margin).map(|gain| (10.0 * gain.mean).round() / 10.0);
        profiles::write_profile(path, &Profile { gain, ..profile.clone() })?;
        eprintln!(
            "With {}, focus is {}.",
            path.display(),
            if gain.is_some() { "now the default" } else { "not the default: no gain is certain" }
        );
    }
    Ok(())
}

async fn ask_all(
    args: &Args,
    local: &LocalServer,
    sets: &[Vec<Question>],
    variants: Vec<Variant>,
    cache: &mut ResultCache<Outcome>,
) -> Result<Results> {
    let client = Client::new(&local.url, None)?;
    let model = &local.model;
    let weights = model.profile.as_ref().map(|profile| &profile.weights);
    let inputs = (&model.identity, model.budget.weight_bytes, args.model.arithmetic(), weights, args.warm);
    let model_key = result_cache::compute_model_key(model.accelerator.as_ref(), &[], &inputs);
    let scorer = model.scorer.as_ref().and_then(LazyScorer::get_if_loaded);
    let scored_key = scorer.map(|scorer| result_cache::compute_key(&(&model_key, &scorer.profile)));
    let mut all: Vec<_> =
        variants.into_iter().map(|variant| (variant, sets.iter().map(|_| Vec::new()).collect::<Vec<_>>())).collect();
    // The sets take turns, so that a run that was stopped has as much of each.
    let mut order: Vec<_> = sets
        .iter()
        .enumerate()
        .flat_map(|(set, questions)| (0..questions.len().min(args.limit())).map(move |number| (number, set)))
        .collect();
    order.sort_unstable();

    // `off` can go on from the layers that `paper` leaves in the cache, but not the other way round.
    let mut turns: Vec<usize> = (0..all.len()).collect();
    turns.sort_by_key(|&turn| all[turn].0.mode != Mode::Paper);

    let bar = text::progress(order.len() * all.len());
    let mut too_long = 0;
    'questions: for (number, set) in order {
        let (before, rest) = sets[set].split_at(number);
        let location = |error| anyhow!("{}, question {}: {error}", args.files[set].display(), number + 1);
        let mut judged = Vec::new();
        for (variant, _) in turns.iter().map(|&turn| &all[turn]) {
            let question = variant
                .layout
                .arrange(&rest[0], rest[1..].iter().chain(before).take(DISTRACTOR_SOURCE_COUNT))
                .map_err(location)?;
            let mut request = trial::request(&question, variant, args.long_answers);
            let is_scored = variant.mode == Mode::Focus || variant.study == Study::Rerank;
            let key =
                result_cache::compute_key(&(scored_key.as_ref().filter(|_| is_scored).unwrap_or(&model_key), &request));
            if cache.get(&key).is_none() {
                request["cache_salt"] = (!args.warm).then(|| key.clone()).into();
                match trial::run(&client, &request).await {
                    Err(error) if error.downcast_ref().is_some_and(ApiError::is_for_size) => {
                        // It goes from every variant, so that the rest stay paired.
                        too_long += 1;
                        bar.inc((all.len() - judged.len()) as u64);
                        continue 'questions;
                    }
                    outcome => {
                        cache.add(key.clone(), Outcome { id: question.id.clone(), ..outcome.map_err(location)? })?
                    }
                }
            } else {
                bar.reset_eta();
            }
            judged.push(Judged::new(cache.get(&key).context("the outcome was just added")?.clone(), question));
            bar.inc(1);
        }
        turns.iter().zip(judged).for_each(|(&turn, judged)| all[turn].1[set].push(judged));
    }
    bar.finish_and_clear();
    if too_long > 0 {
        eprintln!("Left out {too_long} question(s) that exceed the model's context.");
    }
    if let Some(set) = all[0].1.iter().position(Vec::is_empty) {
        bail!("no question of {} fits the model's context", args.files[set].display());
    }
    let names = args.files.iter().map(|path| path.file_stem().unwrap_or_default().to_string_lossy().into());
    Ok(Results { sets: names.collect(), all, timed: !args.warm })
}
