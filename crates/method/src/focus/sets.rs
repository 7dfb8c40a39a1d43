//! The small sets of paragraphs that might be a request's whole evidence.
//!
//! Sets are judged rather than paragraphs, because evidence works together: it covers the question once, and each of
//! its paragraphs is named by the question or linked to another.

use std::collections::HashMap;

use itertools::Itertools;

use super::LexicalFeatures;
use super::lexical_features::Link;
use super::logistic::sigmoid;
use crate::ranking;

/// A request that needs more paragraphs than this needs them all.
pub const LARGEST_SET: usize = 4;
/// Every set but a single paragraph holds one of this many candidates, which keeps the work linear.
const CANDIDATES: usize = 8;
/// What being named, or linked to a likely paragraph, adds to a logit when candidates are picked.
const CLUE_WEIGHT: f32 = 3.0;

/// [`LexicalFeatures::ties`], by source.
type Ties = HashMap<usize, Vec<f32>>;
/// [`LexicalFeatures::link`], by its two ends.
type Links = HashMap<(usize, usize), Link>;

pub(super) struct Sets {
    /// Each in ascending order.
    members: Vec<Vec<usize>>,
    /// For each set, what the regression sees.
    pub rows: Vec<Vec<f32>>,
}

impl Sets {
    pub const FEATURES: usize = 14;

    /// Every paragraph alone and with each candidate, and every three or four candidates. `logits` are the heads'.
    pub fn new(logits: &[f32], lexical_features: &LexicalFeatures) -> Self {
        let mut ties: Ties = best(logits).into_iter().map(|source| (source, lexical_features.ties(source))).collect();
        let (all, candidates) = (0..logits.len(), candidates(logits, lexical_features, &ties));
        ties.retain(|source, _| candidates.contains(source));
        for &source in &candidates {
            ties.entry(source).or_insert_with(|| lexical_features.ties(source));
        }
        let pairs = candidates.iter().cartesian_product(all.clone()).filter(|(a, b)| *a != b);
        let larger = (3..=LARGEST_SET).flat_map(|size| candidates.iter().copied().combinations(size));
        let members = all.map(|index| vec![index]).chain(pairs.map(|(&a, b)| vec![a, b])).chain(larger);
        let members: Vec<Vec<usize>> = members.map(|set| set.into_iter().sorted().collect()).unique().collect();
        let linked = members.iter().flat_map(|set| ends(set)).unique();
        let links = linked.map(|(from, to)| ((from, to), lexical_features.link(from, to))).collect();
        Self {
            rows: members.iter().map(|set| describe(set, logits, lexical_features, &ties, &links).into()).collect(),
            members,
        }
    }

    pub fn position(&self, supporting: &[bool]) -> Option<usize> {
        let expected: Vec<usize> = supporting.iter().positions(|&needed| needed).collect();
        self.members.iter().position(|set| *set == expected)
    }

    /// For each of `count` paragraphs, the summed `probabilities` of the sets that hold it.
    pub fn by_paragraph(&self, probabilities: &[f64], count: usize) -> Vec<f64> {
        let mut sums = vec![0.0; count];
        for (set, chance) in self.members.iter().zip(probabilities) {
            set.iter().for_each(|&index| sums[index] += chance);
        }
        sums
    }
}

fn best(values: &[f32]) -> Vec<usize> {
    ranking(&values.iter().copied().map(f64::from).collect_vec()).into_iter().take(CANDIDATES).collect()
}

/// `ties` are those of the paragraphs with the best logits.
fn candidates(logits: &[f32], lexical_features: &LexicalFeatures, ties: &Ties) -> Vec<usize> {
    let mut linked = vec![0.0f32; logits.len()];
    for (&source, ties) in ties {
        for (index, &tie) in ties.iter().enumerate().filter(|&(index, _)| index != source) {
            let Link { opening, subject, .. } = lexical_features.link(source, index);
            linked[index] = linked[index].max(sigmoid(logits[source]) * opening.max(subject).max(tie));
        }
    }
    best(
        &(0..logits.len())
            .map(|index| logits[index] + CLUE_WEIGHT * (lexical_features.named(index) + linked[index]))
            .collect_vec(),
    )
}

/// Every two members, both ways round.
fn ends(set: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    set.iter().copied().cartesian_product(set.iter().copied()).filter(|(from, to)| from != to)
}

fn describe(
    set: &[usize],
    logits: &[f32],
    lexical_features: &LexicalFeatures,
    ties: &Ties,
    links: &Links,
) -> [f32; Sets::FEATURES] {
    let links: Vec<(usize, usize, &Link)> = ends(set).map(|(from, to)| (from, to, &links[&(from, to)])).collect();
    let each = |value: fn(&LexicalFeatures, usize) -> f32| set.iter().map(move |&index| value(lexical_features, index));
    // The strongest link of a kind into each member, summed.
    let inward = |strength: &dyn Fn(usize, usize, &Link) -> f32| -> f32 {
        let into = |index: usize| links.iter().filter(move |link| link.1 == index);
        set.iter()
            .map(|&index| into(index).map(|(from, to, link)| strength(*from, *to, link)).fold(0.0, f32::max))
            .sum()
    };
    let attachment = |&index: &usize| {
        let touching = links.iter().filter(|(from, to, _)| [*from, *to].contains(&index));
        touching
            .map(|(_, _, link)| link.opening.max(link.subject).max(link.codes))
            .fold(lexical_features.named(index), f32::max)
    };
    let own_logits = || set.iter().map(|&index| logits[index]);
    [
        f32::from(set.len() == 1),
        f32::from(set.len() == 3),
        f32::from(set.len() == 4),
        own_logits().sum(),
        own_logits().fold(f32::MAX, f32::min),
        each(LexicalFeatures::named).sum(),
        each(LexicalFeatures::named).fold(0.0, f32::max),
        // Together, these two tell what the members repeat of each other.
        each(LexicalFeatures::own_coverage).sum(),
        lexical_features.coverage(set),
        inward(&|_, _, link| link.opening),
        inward(&|_, _, link| link.subject),
        inward(&|from, to, link| lexical_features.named(from) * link.subject * (1.0 - lexical_features.named(to))),
        inward(&|from, to, _| ties.get(&from).map_or(0.0, |ties| ties[to])),
        if set.len() == 1 { 0.0 } else { set.iter().map(attachment).fold(1.0, f32::min) },
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::focus::Text;

    #[test]
    fn sets_grow_linearly_and_reach_a_linked_paragraph_that_the_heads_overlook() {
        let mut bodies: Vec<String> = (0..100).map(|index| format!("filler{index} only")).collect();
        (bodies[0], bodies[99]) = ("Skarven has a Halden pump.".into(), "Halden is from Porto.".into());
        let texts = bodies.iter().map(|body| Text { title: None, body }).collect_vec();
        let mut logits = vec![-4.0; 100];
        (logits[0], logits[99]) = (5.0, -5.0);
        let sets = Sets::new(&logits, &LexicalFeatures::new("Where is Skarven's pump from?", &texts));
        let has = |expected: &[usize]| {
            sets.position(&(0..100).map(|index| expected.contains(&index)).collect_vec()).is_some()
        };
        assert_eq!([&[50][..], &[0, 50], &[0, 1, 99], &[50, 51], &[]].map(has), [true, true, true, false, false]);
        assert_eq!(sets.rows.len(), 100 + (8 * 92 + 28) + 56 + 70);
    }
}
