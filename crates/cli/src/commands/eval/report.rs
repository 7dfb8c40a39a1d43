//! The HTML report: the table of modes, and a chart for each study that was run.

use dsas_pipeline::{AttentionReport, Mode};

use super::Results;
use super::charts::{Line, escape, heatmap, lines};
use super::measures::{Judged, mean};
use super::plan::Study;
use super::summary::{Cells, HEADINGS, LEGEND, Row};

const STYLE: &str = ":root{color-scheme:light dark}body{font:15px/1.5 system-ui,sans-serif;max-width:1000px;margin:2em auto;padding:0 1em}\
    table{border-collapse:collapse;display:block;overflow-x:auto}td,th{padding:.2em .6em;text-align:right;white-space:nowrap;border-bottom:1px solid #8884}\
    main{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(100%,400px),1fr));gap:2em}figure{margin:0}figcaption{font-weight:600}svg{font-size:12px}";

pub fn html(model: &str, rows: &[Row], results: &Results) -> String {
    let line = |tag: &str, cells: Cells| {
        format!("<tr>{}</tr>\n", cells.map(|cell| format!("<{tag}>{}</{tag}>", escape(&cell))).concat())
    };
    let table: String = [line("th", HEADINGS.map(String::from))]
        .into_iter()
        .chain(rows.iter().map(|row| line("td", row.cells())))
        .collect();
    format!(
        "<!doctype html><html lang='en'><meta charset='utf-8'><meta name='viewport' content='width=device-width'>\
         <title>dsas eval</title><style>{STYLE}</style>\n<h1>{}</h1>\n<table>{table}</table>\n<p>{}</p>\n<main>{}{}{}</main>\n",
        escape(model),
        LEGEND.replace('`', ""),
        flows(results),
        heatmaps(results),
        sweeps(results),
    )
}

/// F1 as one thing varies, with a line for each mode.
fn sweeps(results: &Results) -> String {
    let mut factors: Vec<&str> = Vec::new();
    for (variant, _) in results.swept() {
        factors.extend((!factors.contains(&variant.factor)).then_some(variant.factor));
    }
    let chart = |factor: &str| {
        let (mut points, mut series) = (Vec::new(), Vec::new());
        for mode in Mode::ALL {
            let own = || results.swept().filter(move |(variant, _)| variant.factor == factor && variant.mode == mode);
            let f1 = |sets: &[Vec<Judged>]| {
                mean(sets.iter().filter_map(|set| mean(set.iter().map(|trial| 100.0 * trial.f1))))
            };
            if own().next().is_some() {
                points = own().map(|(variant, _)| variant.point.clone()).collect();
                series
                    .push(Line { name: mode.name().into(), values: own().filter_map(|(_, sets)| f1(sets)).collect() });
            }
        }
        lines(&format!("F1 by {factor}"), &points, &series)
    };
    factors.into_iter().map(chart).collect()
}

fn is_supporting(trial: &Judged, paragraph: usize) -> Option<bool> {
    Some(trial.supporting.as_ref()?[trial.outcome.paragraphs[paragraph].document])
}

/// The paper's analysis: how much attention each kind of paragraph gets in each layer.
fn flows(results: &Results) -> String {
    type Rows = fn(&AttentionReport) -> &Vec<Vec<f32>>;
    type Kind = (&'static str, fn(&Judged) -> bool);
    let by_support: &[Kind] = &[("", |_| true)];
    let by_answer: &[Kind] = &[(", right answers", |trial| trial.exact), (", wrong answers", |trial| trial.f1 == 0.0)];
    let rows: [(&str, Rows); 2] =
        [("question", |attention| &attention.question), ("target", |attention| &attention.target)];
    let mut html = String::new();
    for (variant, sets) in results.of(Study::Flows) {
        let trials: Vec<_> =
            sets.iter().flatten().filter_map(|trial| Some((trial, trial.outcome.attention.as_ref()?))).collect();
        let layers = trials.first().map_or(0, |(_, attention)| attention.question.len());
        for (kinds, (from, rows)) in
            [by_support, by_answer].into_iter().flat_map(|kinds| rows.map(|rows| (kinds, rows)))
        {
            let line = |(suffix, holds): Kind, supporting: bool| {
                let value = |layer: usize| {
                    let flows = trials.iter().filter(|(trial, _)| holds(trial)).flat_map(|&(trial, attention)| {
                        rows(attention)[layer]
                            .iter()
                            .enumerate()
                            .filter(move |&(index, _)| is_supporting(trial, index) == Some(supporting))
                    });
                    mean(flows.map(|(_, &flow)| flow.into()))
                };
                let name = format!("{}{suffix}", if supporting { "supporting" } else { "other" });
                Line { name, values: (0..layers).filter_map(value).collect() }
            };
            let series: Vec<_> = kinds.iter().flat_map(|&kind| [line(kind, false), line(kind, true)]).collect();
            let title = format!("Flow from a paragraph to the {from} by layer, in mode {}", variant.mode.name());
            html += &lines(&title, &(0..layers).map(|layer| layer.to_string()).collect::<Vec<_>>(), &series);
        }
    }
    html
}

/// The first question's paragraphs, plain and steered, on one scale.
fn heatmaps(results: &Results) -> String {
    let firsts = || {
        results.of(Study::Flows).filter_map(|(variant, sets)| {
            Some((variant.mode, &sets[0][0], &sets[0][0].outcome.attention.as_ref()?.paragraphs))
        })
    };
    let earlier = firsts().flat_map(|(.., values)| values.iter().enumerate().flat_map(|(row, line)| &line[..row]));
    let most = earlier.copied().fold(1e-9, f32::max);
    let chart = |(mode, trial, values): (Mode, &Judged, &Vec<Vec<f32>>)| {
        let name =
            |index: usize| format!("{}{}", index + 1, if is_supporting(trial, index) == Some(true) { "*" } else { "" });
        let title =
            format!("Attention from each paragraph (row) to earlier ones, in mode {}; * is supporting", mode.name());
        heatmap(&title, &(0..values.len()).map(name).collect::<Vec<_>>(), values, most)
    };
    firsts().map(chart).collect()
}
