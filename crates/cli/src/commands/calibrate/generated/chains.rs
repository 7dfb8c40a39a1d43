//! Pairs of documents linked only by a code somewhere in their texts, as in manuals, tickets and catalogues.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{SYLLABLES, Slots, fill, shuffled, word};
use crate::commands::calibrate::groups::{Ask, ExampleGroup};

/// Its texts have the slots `{name}`, `{code}`, `{city}` and `{number}`.
struct Domain {
    /// A title and a text, which ties a name to a code.
    first: [&'static str; 2],
    /// The same, from the code to a city.
    second: [&'static str; 2],
    /// Each needs both.
    chained: [&'static str; 3],
    /// Needs the first.
    direct: &'static str,
    /// Needs all.
    broad: &'static str,
}

const DOMAINS: [Domain; 5] = [
    Domain {
        first: [
            "{name} printer",
            "The {name} prints on both sides of a page. It takes the {code} cartridge, which lasts about a year.",
        ],
        second: [
            "Depot {number}",
            "Depot {number} is in {city} and closes at five. It stocks paper and the {code} cartridge.",
        ],
        chained: [
            "In which city can I get a cartridge for the {name} printer?",
            "Which depot stocks what the {name} needs?",
            "Which printer's cartridge is kept in {city}?",
        ],
        direct: "Which cartridge does the {name} take?",
        broad: "Which printers are there, and what does each take?",
    },
    Domain {
        first: [
            "Service: {name}",
            "This page describes {name}. It is deployed twice a week and stores its data in {code}.",
        ],
        second: ["On-call rota {number}", "Pages for {code} go to the {city} team, on extension {number}."],
        chained: [
            "Who do I page when the database behind {name} is down?",
            "What extension should I call about {name}'s storage?",
            "Which service depends on the {city} team?",
        ],
        direct: "Where does {name} store its data?",
        broad: "List the teams and their extensions.",
    },
    Domain {
        first: [
            "Order for {name} Ltd",
            "We confirmed the order of {name} Ltd on Monday. The goods were packed into container {code}.",
        ],
        second: ["Notice {number}", "A storm has delayed several sailings. Container {code} is now waiting in {city}."],
        chained: [
            "Where are the goods for {name} Ltd?",
            "Which port holds {name}'s order?",
            "Whose order is stuck in {city}?",
        ],
        direct: "When was the order of {name} Ltd confirmed?",
        broad: "Which orders are delayed?",
    },
    Domain {
        first: ["{name} seminar", "Students on the {name} seminar write two essays. It meets weekly in {code}."],
        second: [
            "Campus guide, part {number}",
            "The {city} building has a lift and {number} desks. Its top floor holds {code}.",
        ],
        chained: [
            "Which building do I go to for the {name} seminar?",
            "How many desks has the building where {name} meets?",
            "What is taught in the {city} building?",
        ],
        direct: "How many essays does the {name} seminar ask for?",
        broad: "Which building has the most desks?",
    },
    Domain {
        first: [
            "The {name} plan",
            "Customers on the {name} plan pay monthly. Their claims are handled under policy {code}.",
        ],
        second: ["Terms, section {number}", "Under {code}, a claim must reach our {city} office within {number} days."],
        chained: [
            "How long do I have to claim on the {name} plan?",
            "Where do {name} customers send a claim?",
            "Which plan's claims go to {city}?",
        ],
        direct: "How do customers pay for the {name} plan?",
        broad: "How do the plans' deadlines differ?",
    },
];

const BYSTANDERS: [[&str; 2]; 3] = [
    ["Opening hours", "The front desk is staffed on weekdays. Outside those hours, leave a message."],
    ["Privacy", "Personal data is kept for two years, and is never sold."],
    ["Feedback", "Tell us what is missing from these pages. We read every note."],
];

pub fn create_group(number: usize) -> ExampleGroup {
    let (rng, domain) = (&mut StdRng::seed_from_u64(!(number as u64)), &DOMAINS[number % DOMAINS.len()]);
    let (pairs, prefix) = (rng.random_range(3..8), word(rng, ""));
    let slots: Vec<Slots> = (0..pairs)
        .map(|index| {
            let serial = 8 * rng.random_range(2..100) + index;
            let code = match number % 4 {
                0 => format!("{}-{serial}", prefix[..2].to_uppercase()),
                1 => format!("{prefix} {serial}"),
                2 => word(rng, SYLLABLES[index]).to_lowercase(),
                _ => format!("{}{serial}", &prefix[..1]),
            };
            let (name, city) = (word(rng, SYLLABLES[15 - index]), word(rng, SYLLABLES[index]) + "ford");
            vec![("name", name), ("code", code), ("city", city), ("number", (index + 4).to_string())]
        })
        .collect();
    let linked =
        slots.iter().flat_map(|slots| [domain.first, domain.second].map(|texts| texts.map(|text| fill(text, slots))));
    let texts = linked.chain(BYSTANDERS[..number % 4].iter().map(|texts| texts.map(String::from)));
    let (documents, places) = shuffled(texts.map(Into::into).collect(), rng);

    let mut ask = |text: &str, needed: usize| {
        let pair = rng.random_range(0..pairs);
        let supporting =
            (0..places.len()).filter(|&place| (2 * pair..2 * pair + needed).contains(&places[place])).collect();
        Ask { text: fill(text, &slots[pair]), supporting, broad: needed == 0 }
    };
    let mut asks: Vec<_> = domain.chained.iter().chain(&domain.chained[..2]).map(|text| ask(text, 2)).collect();
    asks.extend([ask(domain.direct, 1), ask(domain.broad, 0)]);
    ExampleGroup::new(number, documents, asks)
}
