//! Made-up documents and requests, the same for every side of a comparison.

use dsas_prompt::{Chat, Document, Message, PromptFormat, Role};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

const CITIES: [&str; 8] = ["Porto", "Leeds", "Turku", "Graz", "Lyon", "Brno", "Cork", "Malmö"];
const VERBS: [&str; 8] = ["builds", "tests", "ships", "repairs", "stores", "designs", "paints", "recycles"];
const KINDS: [&str; 8] = ["quiet", "steel", "compact", "heated", "spare", "sealed", "light", "older"];
const PARTS: [&str; 8] = ["pumps", "motors", "valves", "filters", "hinges", "sensors", "cables", "panels"];
const BUYERS: [&str; 6] = ["hospitals", "schools", "farms", "hotels", "ferries", "bakeries"];

pub fn chat(question: &str, documents: Vec<Document>) -> Chat {
    Chat { messages: vec![Message::new(Role::User, question)], documents, ..Chat::default() }
}

/// A chat whose prompt is within a sentence of `tokens` long. Each seed gives its own documents from the first word on.
pub fn sized(
    format: &PromptFormat,
    question: &str,
    tokens: usize,
    documents: usize,
    seed: u64,
) -> anyhow::Result<Chat> {
    let build = |sentences: usize| {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut all = vec![Document::default(); documents.min(sentences)];
        for index in 0..sentences {
            let [city, verb, kind, part, buyer] =
                [&CITIES[..], &VERBS, &KINDS, &PARTS, &BUYERS].map(|words| words.choose(&mut rng).unwrap_or(&""));
            let document = &mut all[index % documents];
            document.title.get_or_insert_with(|| format!("Plant {}", rng.random_range(1000..10000)));
            let space = if document.text.is_empty() { "" } else { " " };
            document.text += &format!("{space}The site near {city} {verb} {kind} {part} for {buyer}.");
        }
        chat(question, all)
    };
    let (mut fits, mut exceeds) = (2, tokens / 8);
    while fits + 1 < exceeds {
        let middle = (fits + exceeds) / 2;
        *if format.render(&build(middle), usize::MAX / 8)?.tokens.len() <= tokens { &mut fits } else { &mut exceeds } =
            middle;
    }
    Ok(build(fits))
}
