//! The built-in set: made-up documents, with requests whose evidence is known.

mod chains;
mod records;

use dsas_prompt::Document;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};

use super::groups::ExampleGroup;

/// Two groups of records for each of chains.
pub fn create_group(number: usize) -> ExampleGroup {
    if number % 3 == 2 { chains::create_group(number / 3) } else { records::create_group(number - number / 3) }
}

const SYLLABLES: [&str; 16] =
    ["al", "ber", "cor", "dun", "el", "fen", "gar", "hol", "is", "kel", "lor", "mar", "nor", "ros", "tam", "vin"];

fn word(rng: &mut StdRng, ending: &str) -> String {
    let word = SYLLABLES.choose_multiple(rng, 2).copied().collect::<String>() + ending;
    word[..1].to_uppercase() + &word[1..]
}

type Slots = Vec<(&'static str, String)>;

fn fill(text: &str, slots: &[(&str, String)]) -> String {
    slots.iter().fold(text.into(), |text, (slot, value)| text.replace(&format!("{{{slot}}}"), value))
}

/// Titles and texts as documents in a random order, and the index that each had before.
fn shuffled(texts: Vec<(String, String)>, rng: &mut StdRng) -> (Vec<Document>, Vec<usize>) {
    let mut all: Vec<_> = texts.into_iter().enumerate().collect();
    all.shuffle(rng);
    all.into_iter()
        .map(|(index, (title, text))| (Document { title: Some(title), text, ..Document::default() }, index))
        .unzip()
}
