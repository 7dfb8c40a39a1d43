//! `dsas calibrate`: reads the model's attention on requests whose evidence is known, and fits a profile to it.

mod generated;
mod groups;
mod reader;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use dsas_method::focus::{Assessment, Example, LARGEST_SET, Profile, fit};
use dsas_method::{Spans, SteeringParams};

use self::groups::ExampleGroup;
use self::reader::FeatureReader;
use crate::config::model::ModelArgs;
use crate::config::profiles;
use crate::datasets::questions;
use crate::datasets::recall::{is_all_found, is_all_in_top_four};
use crate::datasets::result_cache::ResultCache;
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// Labelled questions, in any format that `dsas eval` reads; with none, only the built-in set is used
    files: Vec<PathBuf>,
    /// The profile to write. Readings are kept beside it, so that a stopped run goes on
    #[arg(long, short, default_value = "profile.json")]
    output: PathBuf,
    /// Questions to take from the start of each file: one number, or one for each [default: all]
    #[arg(long, value_delimiter = ',')]
    limit: Vec<usize>,
    /// Sets of made-up documents to add, each with several requests
    #[arg(long, default_value_t = 60)]
    generated: usize,
    /// How many layers, from the first, the profile reads [default: five eighths]
    #[arg(long)]
    layers: Option<usize>,
    /// Fit the model as a --scorer for other models, which reads each paragraph independently
    #[arg(long)]
    as_scorer: bool,
    /// Words about the files' source and licence, to keep in the profile
    #[arg(long)]
    credit: Option<String>,
    #[command(flatten)]
    model: ModelArgs,
}

/// The example groups from one source.
struct Dataset {
    name: String,
    groups: Vec<ExampleGroup>,
}

impl Args {
    fn load_datasets(&self) -> Result<Vec<Dataset>> {
        ensure!(
            self.limit.len() <= 1 || self.limit.len() == self.files.len(),
            "--limit takes one number, or one for each file"
        );
        let mut datasets = Vec::new();
        for (index, path) in self.files.iter().enumerate() {
            let questions = questions::load(path, self.limit.get(index).or(self.limit.first()).copied())?;
            let unlabelled = |number| {
                format!("{}, question {}: no document is marked as supporting or not", path.display(), number + 1)
            };
            let groups = (0..questions.len())
                .map(|number| ExampleGroup::from_labels(&questions, number).with_context(|| unlabelled(number)));
            let name = path.file_name().unwrap_or_default().to_string_lossy().into();
            datasets.push(Dataset { name, groups: groups.collect::<Result<_>>()? });
        }
        datasets.push(Dataset {
            name: "the built-in set".into(),
            groups: (0..self.generated).map(generated::create_group).collect(),
        });
        datasets.retain(|dataset| !dataset.groups.is_empty());
        Ok(datasets)
    }
}

pub async fn run(args: Args) -> Result<()> {
    let datasets = args.load_datasets()?;
    let groups: Vec<_> =
        datasets.iter().flat_map(|dataset| dataset.groups.iter().map(|group| (&dataset.name, group))).collect();
    ensure!(groups.len() >= 5, "a profile needs at least five questions or generated sets");
    let cache = ResultCache::open(&args.output.with_extension("readings.jsonl"))?;
    let mut reader = FeatureReader::load(args.model, args.as_scorer, args.layers, cache).await?;

    let mut examples = Vec::new();
    let mut origins = Vec::new();
    let bar = text::progress(groups.len());
    for (index, &(name, group)) in bar.wrap_iter(groups.iter().enumerate()) {
        let result = reader.read_group(group, index).await;
        for (example, spans) in
            result.map_err(|error| anyhow!("{name}, in a request `{:.60}`: {error}", group.chats[0].1.text))?
        {
            examples.push(example);
            origins.push((name, spans));
        }
    }
    bar.finish_and_clear();
    if let too_long @ 1.. = groups.iter().map(|(_, group)| group.chats.len()).sum::<usize>() - examples.len() {
        eprintln!("Left out {too_long} request(s) that exceed the model's context.");
    }

    let fitted = fit(&examples).with_context(|| {
        format!("too few questions have 1 to {LARGEST_SET} supporting paragraphs, and others beside them")
    })?;
    println!("On requests that were held out of the fit:");
    for Dataset { name, .. } in &datasets {
        let trials = examples.iter().zip(&fitted.held_out).zip(&origins).filter(|(_, origin)| origin.0 == name);
        println!(
            "{name}: {}",
            summarise_trials(trials.map(|((example, assessment), (_, spans))| (example, assessment, spans)))
        );
    }
    let sources: Vec<_> = datasets
        .iter()
        .map(|dataset| format!("{} of {}", dataset.groups.len(), dataset.name))
        .chain(args.credit)
        .collect();
    profiles::write_profile(
        &args.output,
        &Profile { fitted_on: sources.join("; "), weights: fitted.weights, ..reader.blank_profile },
    )?;
    let path = args.output.display();
    if args.as_scorer {
        println!("Wrote {path}. Use it with `--scorer MODEL --scorer-profile {path}`.");
    } else {
        println!("Wrote {path}. Measure its gain with `dsas eval FILE --profile {path} --record-gain`.");
    }
    Ok(())
}

fn summarise_trials<'a>(trials: impl Iterator<Item = (&'a Example, &'a Assessment, &'a Spans)>) -> String {
    let [mut ranked, mut safe, mut tokens, mut whole] = std::array::from_fn(|_| Vec::new());
    for (example, assessment, spans) in trials {
        let selection = assessment.select(spans, SteeringParams::default().alpha);
        if example.broad {
            whole.push(f64::from(!selection.sets_aside()));
        } else {
            ranked.push(f64::from(is_all_in_top_four(&example.supporting, &assessment.scores)));
            safe.push(f64::from(is_all_found(&example.supporting, |index| selection.kept[index])));
            let dropped: usize = spans
                .paragraphs
                .iter()
                .zip(&selection.kept)
                .filter(|(_, kept)| !**kept)
                .map(|(span, _)| span.len())
                .sum();
            tokens.push(1.0 - dropped as f64 / spans.length as f64);
        }
    }
    let [ranked, safe, tokens, whole] = [ranked, safe, tokens, whole]
        .map(|values: Vec<f64>| 100.0 * values.iter().sum::<f64>() / values.len().max(1) as f64);
    format!(
        "all evidence in the top four {ranked:.0}%, all evidence kept {safe:.0}%, tokens kept {tokens:.0}%; \
         broad requests kept whole {whole:.0}%"
    )
}
