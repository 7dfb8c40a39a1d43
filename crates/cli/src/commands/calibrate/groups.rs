//! Labelled questions as the requests that a profile learns from.

use dsas_method::focus::LARGEST_SET;
use dsas_prompt::{Chat, Document, Message, Role};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::datasets::questions::{Question, ask_briefly};

/// Requests that need every document, whatever the documents are.
const BROAD: [&str; 36] = [
    "Summarise these passages.",
    "Give me a short overview of everything above.",
    "What are the main points?",
    "What are these documents about?",
    "TL;DR",
    "Write one line about each passage.",
    "List all the people who are mentioned.",
    "List every place named in the text.",
    "Which years come up, and what happened in each?",
    "Make a timeline of the events.",
    "Extract all names and dates as JSON.",
    "Put the key facts in a table.",
    "What do these have in common?",
    "How do they differ from one another?",
    "Compare all of them.",
    "Which of these is the oldest?",
    "Who is the youngest person here?",
    "What is the most recent event described?",
    "Which one has the largest number in it?",
    "How many of the passages are about a person?",
    "How many different countries appear?",
    "Sort them by date.",
    "Group the documents by topic.",
    "Do any of these contradict each other?",
    "Which passages mention an organisation?",
    "Is there anything surprising in here?",
    "Translate the text into French.",
    "Write five quiz questions that cover this material.",
    "Can you turn this into a briefing for my manager?",
    "Which of them are American?",
    "Who is mentioned?",
    "What should I take away from all this?",
    "Fasse alle Texte zusammen.",
    "Quels sont les thèmes de ces documents ?",
    "Enumera todas las fechas.",
    "请总结以上所有内容。",
];

const MANNERS: [&str; 5] = [
    "{} Answer in a few words.",
    "{} Explain how you know.",
    "Hi! Quick question: {}",
    "Based on the documents, please answer this. {}",
    "{}\n\nIf the documents do not say, reply that you do not know.",
];

/// One request.
pub struct Ask {
    pub text: String,
    /// The documents that its answer needs, where that can be said.
    pub supporting: Vec<usize>,
    /// Whether it must keep every document.
    pub broad: bool,
}

/// Requests over the same documents, which are computed only once.
pub struct ExampleGroup {
    pub chats: Vec<(Chat, Ask)>,
}

impl ExampleGroup {
    /// Words each request in one of the ways that users do. A third of the groups lose their titles.
    pub fn new(number: usize, mut documents: Vec<Document>, asks: Vec<Ask>) -> Self {
        let mut rng = StdRng::seed_from_u64(number as u64);
        documents.iter_mut().filter(|_| number % 3 == 2).for_each(|document| document.title = None);
        let word = |(index, ask): (usize, Ask)| {
            let (message, question) = match rng.random_range(0..4) {
                manner if index == 0 || (manner == 0 && index > 1) => (ask_briefly(&ask.text), Some(ask.text.clone())),
                1 => (MANNERS.choose(&mut rng).unwrap_or(&"{}").replace("{}", &ask.text), None),
                _ => (ask.text.clone(), None),
            };
            let messages = vec![Message::new(Role::User, message)];
            (Chat { messages, question, documents: documents.clone(), ..Chat::default() }, ask)
        };
        Self { chats: asks.into_iter().enumerate().map(word).collect() }
    }

    /// The question, worded twice; a broad request; and the question before it, which these documents do not answer.
    pub fn from_labels(questions: &[Question], number: usize) -> Option<Self> {
        let question = &questions[number];
        let supporting: Vec<usize> =
            (0..).zip(question.supporting.as_ref()?).filter(|(_, needed)| **needed).map(|(index, _)| index).collect();
        let broad = !(1..=LARGEST_SET).contains(&supporting.len());
        let own = || Ask { text: question.text.clone(), supporting: supporting.clone(), broad };
        let other = |text: &str| Ask { text: text.into(), supporting: Vec::new(), broad: true };
        let shares_text =
            |earlier: &&Question| earlier.documents.iter().any(|a| question.documents.iter().any(|b| a.text == b.text));
        let foreign = questions[..number].last().filter(|earlier| number % 2 == 1 && !shares_text(earlier));
        let asks = [own(), own(), other(BROAD[number % BROAD.len()])]
            .into_iter()
            .chain(foreign.map(|earlier| other(&earlier.text)));
        Some(Self::new(number, question.documents.clone(), asks.collect()))
    }
}
