//! Records and the people behind them, linked by names as in an encyclopedia.

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use super::{SYLLABLES, Slots, fill, shuffled, word};
use crate::commands::calibrate::groups::{Ask, ExampleGroup};

/// A kind of record. Its texts have the slots `{name}`, `{kind}`, `{city}`, `{number}`, `{person}` and `{other}`.
struct Domain {
    noun: &'static str,
    kinds: [&'static str; 4],
    /// They give the kind and the city, the number, and the person.
    facts: [&'static str; 3],
    asides: [&'static str; 3],
    /// Each needs one record.
    lookups: [&'static str; 3],
    /// How to name a record's person without their name.
    role: &'static str,
    /// Needs two records.
    comparison: &'static str,
    /// Each needs the records of one kind.
    lists: [&'static str; 3],
    /// Each needs all records.
    sweeps: [&'static str; 3],
}

const DOMAINS: [Domain; 4] = [
    Domain {
        noun: "Works",
        kinds: ["pumps", "valves", "batteries", "cables"],
        facts: [
            "{name} is a factory in {city} that makes {kind}.",
            "It employs {number} people.",
            "The site is run by {person}.",
        ],
        asides: [
            "A second hall was added after a fire.",
            "Most of its output leaves by rail.",
            "Visitors must sign in at the gate.",
        ],
        lookups: ["What does {name} make?", "How many people work at {name}?", "Which factory is in {city}?"],
        role: "the head of {name}",
        comparison: "Which has more staff, {name} or {other}?",
        lists: ["Which factories make {kind}?", "List all sites that produce {kind}.", "How many plants make {kind}?"],
        sweeps: [
            "Which factory employs the most people?",
            "What is the total number of employees?",
            "Where are the factories?",
        ],
    },
    Domain {
        noun: "Project",
        kinds: ["delayed", "on schedule", "cancelled", "over budget"],
        facts: [
            "{name}, based in the {city} office, is {kind}.",
            "It has {number} open tickets.",
            "{person} owns the roadmap.",
        ],
        asides: [
            "The team meets on Tuesdays.",
            "A review is planned for next quarter.",
            "Two vendors were asked for a quote.",
        ],
        lookups: ["What is the status of {name}?", "Who owns {name}?", "how many tickets are open for {name}"],
        role: "the owner of {name}",
        comparison: "Are {name} and {other} in the same office?",
        lists: [
            "What projects are {kind}?",
            "Name every project that is {kind}.",
            "Who owns the projects that are {kind}?",
        ],
        sweeps: [
            "Which project has the fewest open tickets?",
            "Give me a status report.",
            "Rank the projects by open tickets.",
        ],
    },
    Domain {
        noun: "Inn",
        kinds: ["a pool", "free parking", "a sauna", "a roof garden"],
        facts: [
            "{name} stands near the centre of {city} and offers {kind}.",
            "A night costs {number} euros.",
            "It was founded by {person}.",
        ],
        asides: [
            "Breakfast is served until ten.",
            "Guests praise the quiet rooms.",
            "Bookings can be changed a day ahead.",
        ],
        lookups: ["How much is a night at {name}?", "Tell me about {name}.", "Where can I stay in {city}?"],
        role: "the founder of {name}",
        comparison: "Is {name} cheaper than {other}?",
        lists: [
            "Which hotels have {kind}?",
            "Show me all the places with {kind}.",
            "What is the cheapest hotel with {kind}?",
        ],
        sweeps: [
            "What is the most expensive hotel?",
            "Compare the hotels on price.",
            "Which ones cost less than 400 euros?",
        ],
    },
    Domain {
        noun: "Trial",
        kinds: ["asthma", "migraine", "diabetes", "insomnia"],
        facts: [
            "{name} tested a new treatment for {kind} in {city}.",
            "It enrolled {number} patients.",
            "Its report was written by {person}.",
        ],
        asides: ["Side effects were mild.", "The control group was given a placebo.", "Follow-up lasted a year."],
        lookups: [
            "What condition did {name} study?",
            "Where did {name} take place?",
            "Which study enrolled {number} patients?",
        ],
        role: "the author of the {name} report",
        comparison: "Compare {name} with {other}.",
        lists: [
            "Which trials were about {kind}?",
            "Summarise the research on {kind}.",
            "In which cities was {kind} studied?",
        ],
        sweeps: [
            "Which was the largest study?",
            "What is the average number of patients?",
            "What conditions were studied?",
        ],
    },
];

/// Each of a person's facts, and a question about them as `{who}`.
const LIVES: [(&str, &str); 3] = [
    ("{person} was born in {year}.", "In what year was {who} born?"),
    ("{person} grew up in {city}.", "Where did {who} grow up?"),
    ("{person} studied {subject}.", "What did {who} study?"),
];
const SUBJECTS: [&str; 6] = ["law", "chemistry", "music", "geology", "economics", "nursing"];

pub fn create_group(number: usize) -> ExampleGroup {
    let (rng, domain) = (&mut StdRng::seed_from_u64(number as u64), &DOMAINS[number % DOMAINS.len()]);
    let (records, people) = (rng.random_range(4..16), rng.random_range(2..5));
    // One record more than the documents hold, to ask about in vain. No two get the same name, city or number.
    let slots: Vec<Slots> = (0..=records)
        .map(|index| {
            let person = format!("{} {}", word(rng, "a"), word(rng, SYLLABLES[index]));
            let name = format!("{} {}", word(rng, SYLLABLES[15 - index]), domain.noun);
            let (kind, city) = (domain.kinds[rng.random_range(0..4)].into(), word(rng, SYLLABLES[index]) + "ton");
            let number = (16 * rng.random_range(3..60) + index).to_string();
            vec![("name", name), ("kind", kind), ("city", city), ("number", number), ("person", person)]
        })
        .collect();
    let mut documents = Vec::new();
    for slots in &slots[..records] {
        let count = rng.random_range(0..3);
        let mut sentences: Vec<&str> =
            domain.facts.iter().chain(domain.asides.choose_multiple(rng, count)).copied().collect();
        sentences[1..].shuffle(rng);
        documents.push((fill("{name}", slots), fill(&sentences.join(" "), slots)));
    }
    for slots in &slots[..people] {
        let (year, subject) = (rng.random_range(1950..1995).to_string(), SUBJECTS[rng.random_range(0..6)].into());
        let life = [&[("year", year), ("city", word(rng, "by")), ("subject", subject)], &slots[..]].concat();
        documents.push((fill("{person}", slots), fill(&LIVES.map(|(fact, _)| fact).join(" "), &life)));
    }

    let (documents, places) = shuffled(documents, rng);
    let ask = |text: &str, about: usize, needs: &[usize], broad| Ask {
        text: fill(&fill(text, &slots[about]), &[("other", fill("{name}", &slots[0]))]),
        supporting: (0..places.len()).filter(|&place| needs.contains(&places[place])).collect(),
        broad,
    };
    let mut pick =
        |texts: &[&'static str], below: usize| (texts[rng.random_range(0..texts.len())], rng.random_range(0..below));
    let mut asks = Vec::new();
    for _ in 0..2 {
        let (text, about) = pick(&LIVES.map(|(_, question)| question), people);
        asks.push(ask(&text.replace("{who}", domain.role), about, &[about, records + about], false));
        let (text, about) = pick(&domain.lookups, records);
        asks.push(ask(text, about, &[about], false));
        let (text, about) = pick(&domain.lists, records);
        let alike: Vec<usize> = (0..records).filter(|&other| slots[other][1] == slots[about][1]).collect();
        asks.push(ask(text, about, &alike, true));
        asks.push(ask(pick(&domain.sweeps, 1).0, 0, &[], true));
    }
    asks.push(ask(domain.comparison, records - 1, &[0, records - 1], false));
    asks.push(ask(pick(&domain.lookups, 1).0, records, &[], true));

    ExampleGroup::new(number, documents, asks)
}
