//! What words tell of a paragraph: whether the question names it, and how it is linked to others.

use std::collections::{BTreeSet, HashMap, HashSet};

use itertools::Itertools;
use unicode_segmentation::UnicodeSegmentation;

/// A paragraph says what it is about within this many words.
const OPENING: usize = 6;
/// A title is matched on this many of its words.
const LONGEST_SUBJECT: usize = 16;
/// A subject whose words are less rare than this in all tells no paragraph apart, so it is never named in full.
const LEAST_RARITY: f32 = 0.25;
const NAMED_ABOVE: f32 = 0.7;

pub struct Text<'a> {
    /// Only for a document's first paragraph.
    pub title: Option<&'a str>,
    pub body: &'a str,
}

/// A word or a pair of words, in lower case.
type Term = usize;

struct Paragraph {
    terms: BTreeSet<Term>,
    /// The title or, without one, the name that the text opens with.
    subject: Vec<Term>,
    /// Capitalised words that the question lacks and that no paragraph has in lower case.
    names: BTreeSet<Term>,
    opening_names: BTreeSet<Term>,
    /// Names and numbers, alone and in pairs, that the question lacks.
    codes: BTreeSet<Term>,
    /// Words that the question lacks and just one other paragraph has.
    exclusive: BTreeSet<Term>,
    /// The question's words that it has.
    asked: BTreeSet<Term>,
    /// Whether one of those is a name or a number that no other paragraph has.
    singled_out: bool,
}

/// How strongly one paragraph points to another, each from 0 to 1.
pub(super) struct Link {
    /// By names that the other opens with.
    pub opening: f32,
    /// By naming the other's subject.
    pub subject: f32,
    /// By names and numbers anywhere in both.
    pub codes: f32,
}

#[derive(Default)]
pub struct LexicalFeatures {
    /// The summed rarity of the question's words that some paragraph has.
    question_weight: f32,
    paragraphs: Vec<Paragraph>,
    /// For each term, how many paragraphs hold it.
    counts: Vec<u32>,
    /// From 0, for a term in every paragraph, to 1 for a term in one.
    rarities: Vec<f32>,
    /// By paragraph, because every set asks these of its members.
    named: Vec<f32>,
    own_coverage: Vec<f32>,
}

#[derive(Default)]
struct Lexicon {
    words: HashMap<String, Term>,
    pairs: HashMap<[Term; 2], Term>,
}

impl Lexicon {
    fn len(&self) -> usize {
        self.words.len() + self.pairs.len()
    }

    /// The terms of the words, and of each with the next.
    fn terms(&mut self, words: &[&str]) -> [Vec<Term>; 2] {
        let word = |word: &&str| {
            let next = self.len();
            *self.words.entry(word.to_lowercase()).or_insert(next)
        };
        let words: Vec<Term> = words.iter().map(word).collect();
        let pair = |pair: &[Term]| {
            let next = self.len();
            *self.pairs.entry([pair[0], pair[1]]).or_insert(next)
        };
        let pairs = words.windows(2).map(pair).collect();
        [words, pairs]
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric()).flat_map(str::unicode_words)
}

fn is_lower(word: &str) -> bool {
    word.starts_with(char::is_lowercase)
}

fn is_upper(word: &str) -> bool {
    word.starts_with(char::is_uppercase)
}

impl Text<'_> {
    /// How many of the first words, the title's included, name the subject.
    fn subject_length(&self) -> usize {
        if let Some(title) = self.title {
            return words(title.split(" (").next().unwrap_or_default()).take(LONGEST_SUBJECT).count();
        }
        let lead: Vec<_> =
            words(self.body.split(['(', ',', ';', ':']).next().unwrap_or_default()).take(OPENING + 2).collect();
        // A short word may join two parts of a name, as in "Bank of Japan".
        let joins = |index: usize| lead[index].len() <= 3 && lead.get(index + 1).is_some_and(|next| !is_lower(next));
        (0..lead.len()).take_while(|&index| !is_lower(lead[index]) || joins(index)).count()
    }
}

impl LexicalFeatures {
    pub fn new(question: &str, texts: &[Text]) -> Self {
        let mut lexicon = Lexicon::default();
        let [asked, asked_pairs] = lexicon.terms(&words(question).collect::<Vec<_>>());
        let question: BTreeSet<Term> = asked.into_iter().collect();
        let in_question: HashSet<Term> = question.iter().copied().chain(asked_pairs).collect();
        let (mut paragraphs, mut common) = (Vec::new(), HashSet::new());
        for text in texts {
            let written: Vec<_> = words(text.title.unwrap_or_default()).chain(words(text.body)).collect();
            let [terms, pairs] = lexicon.terms(&written);
            common.extend(terms.iter().zip(&written).filter(|(_, word)| is_lower(word)).map(|(&term, _)| term));
            // The terms, of `width` words each, that the question lacks and whose words are all of a `kind`.
            let new = |terms: &[Term], width: usize, kind: fn(&str) -> bool| -> BTreeSet<Term> {
                let found = terms.iter().zip(written.windows(width));
                let found =
                    found.filter(|(term, words)| !in_question.contains(term) && words.iter().all(|word| kind(word)));
                found.map(|(&term, _)| term).collect()
            };
            paragraphs.push(Paragraph {
                subject: terms.iter().take(text.subject_length()).copied().collect(),
                names: new(&terms, 1, is_upper),
                opening_names: new(&terms[..OPENING.min(terms.len())], 1, is_upper),
                codes: &new(&terms, 1, |word| !is_lower(word)) | &new(&pairs, 2, |word| !is_lower(word)),
                exclusive: new(&terms, 1, |_| true),
                asked: terms.iter().copied().filter(|term| question.contains(term)).collect(),
                singled_out: false,
                terms: terms.into_iter().chain(pairs).collect(),
            });
        }
        let mut counts = vec![0; lexicon.len()];
        paragraphs.iter().flat_map(|paragraph| &paragraph.terms).for_each(|&term| counts[term] += 1);
        for (paragraph, text) in paragraphs.iter_mut().zip(texts) {
            // A text's first word has a capital whether it is a name or not.
            paragraph.subject.retain(|term| text.title.is_some() || !common.contains(term));
            paragraph.names.retain(|term| !common.contains(term));
            paragraph.codes.retain(|term| counts[*term] > 1 && !common.contains(term));
            paragraph.exclusive.retain(|&term| counts[term] == 2);
            paragraph.singled_out = paragraph.asked.iter().any(|term| counts[*term] == 1 && !common.contains(term));
        }
        let all = (texts.len() + 1) as f32;
        let rarities = counts.iter().map(|&count| (all / count as f32).log(all)).collect();
        let mut lexical_features = Self { question_weight: 1.0, paragraphs, counts, rarities, ..Self::default() };
        lexical_features.question_weight = lexical_features.coverage(&(0..texts.len()).collect_vec()).max(1e-6);
        lexical_features.named = lexical_features
            .paragraphs
            .iter()
            .map(|paragraph| lexical_features.names(&paragraph.asked, paragraph))
            .collect();
        lexical_features.own_coverage = (0..texts.len()).map(|index| lexical_features.coverage(&[index])).collect();
        lexical_features
    }

    /// How fully `terms` name a paragraph's subject, from 0 to 1.
    fn names(&self, terms: &BTreeSet<Term>, Paragraph { subject, .. }: &Paragraph) -> f32 {
        let weight = |held: bool| {
            subject.iter().filter(|term| !held || terms.contains(term)).map(|&term| self.rarities[term]).sum::<f32>()
        };
        (weight(true) / weight(false).max(LEAST_RARITY)).powi(2)
    }

    /// From 0 to 1, by how many terms two paragraphs share and how few others have them.
    fn overlap(&self, a: &BTreeSet<Term>, b: &BTreeSet<Term>) -> f32 {
        1.0 - (-a.intersection(b).map(|&term| 1.0 / (self.counts[term] - 1) as f32).sum::<f32>()).exp()
    }

    /// Each paragraph's share of the rare terms by which `source` points to others, such as a part's number.
    pub(super) fn ties(&self, source: usize) -> Vec<f32> {
        let own = &self.paragraphs[source];
        let strength = |other: &Paragraph| {
            let codes: f32 =
                own.codes.intersection(&other.codes).map(|&term| ((self.counts[term] - 1) as f32).powi(-3)).sum();
            codes + own.exclusive.intersection(&other.exclusive).count() as f32 / 4.0
        };
        let mut ties: Vec<f32> = self.paragraphs.iter().map(strength).collect();
        ties[source] = 0.0;
        // The constant keeps a weak tie from counting in full when it is the only one.
        let total = ties.iter().sum::<f32>() + 0.1;
        ties.into_iter().map(|tie| tie / total).collect()
    }

    /// How fully the question names a paragraph's subject, from 0 to 1.
    pub(super) fn named(&self, index: usize) -> f32 {
        self.named[index]
    }

    /// Whether the question names a paragraph's subject, or something that only this paragraph has.
    pub(super) fn is_asked_for(&self, index: usize) -> bool {
        self.named(index) > NAMED_ABOVE || self.paragraphs[index].singled_out
    }

    /// The share of the question's words that these paragraphs hold between them. Rare words count more.
    pub(super) fn coverage(&self, indices: &[usize]) -> f32 {
        let held = indices.iter().map(|&index| &self.paragraphs[index].asked).kmerge().dedup();
        held.map(|&term| self.rarities[term]).sum::<f32>() / self.question_weight
    }

    /// The coverage of one paragraph alone.
    pub(super) fn own_coverage(&self, index: usize) -> f32 {
        self.own_coverage[index]
    }

    pub(super) fn link(&self, from: usize, to: usize) -> Link {
        let (from, to) = (&self.paragraphs[from], &self.paragraphs[to]);
        Link {
            opening: self.overlap(&from.names, &to.opening_names),
            subject: self.names(&from.terms, to),
            codes: self.overlap(&from.codes, &to.codes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_step_is_linked_with_or_without_titles() {
        let all = [
            ("Skarven (ship)", "Skarven is a ferry. Its pump is a Halden Mark."),
            ("Corvus", "Corvus is a pump from Leeds."),
            ("Halden Mark", "Halden Mark is a pump from Porto."),
        ];
        for titled in [true, false] {
            let texts = all.map(|(title, body)| Text { title: titled.then_some(title), body });
            let lexical_features = LexicalFeatures::new("Where is Skarven's pump from?", &texts);
            assert_eq!([0, 1, 2].map(|index| lexical_features.named(index)), [1.0, 0.0, 0.0]);
            let [wrong, right] =
                [1, 2].map(|to| lexical_features.link(0, to)).map(|link| [link.opening, link.subject, link.codes]);
            assert!(wrong == [0.0; 3] && right.iter().all(|&strength| strength > 0.6), "{wrong:?} {right:?}");
            assert!(lexical_features.coverage(&[0]) < 0.9 && lexical_features.coverage(&[0, 2]) == 1.0);
        }
    }

    #[test]
    fn an_article_or_a_title_that_all_share_names_nothing() {
        for title in [None, Some("Manual")] {
            let texts = ["The kettle boils"; 9].map(|body| Text { title, body });
            assert!(LexicalFeatures::new("What does the manual say of the kettle?", &texts).named(0) < 0.05);
        }
    }

    #[test]
    fn a_shared_code_ties_two_paragraphs_more_than_shared_wording() {
        let bodies = [
            "The kettle takes fuse F-7.",
            "The toaster takes fuse F-9.",
            "The iron takes fuse F-2.",
            "Bin 4 holds F-9.",
            "Bin 5 holds F-7.",
        ];
        let ties =
            LexicalFeatures::new("Where is the kettle's fuse?", &bodies.map(|body| Text { title: None, body })).ties(0);
        assert!(ties[4] > 0.8 && ties[..4].iter().all(|&tie| tie < 0.05), "{ties:?}");
    }
}
