mod common;

use std::ops::Range;

use common::{CHATML, CONTROLS, FIRST_CONTROL, seeded};
use dsas_prompt::{Chat, Document, Message, Prompt, Role};
use proptest::prelude::*;

fn decode(prompt: &Prompt, span: Range<usize>) -> String {
    let bytes: Vec<u8> = prompt.tokens[span].iter().flat_map(|&token| CHATML.token_bytes(token)).copied().collect();
    String::from_utf8_lossy(&bytes).into()
}

fn chat(system: &str, question: &str, documents: &[String], max_paragraph_tokens: usize) -> Chat {
    let documents = documents.iter().map(|text| Document { text: text.clone(), ..Document::default() }).collect();
    let messages = vec![Message::new(Role::System, system), Message::new(Role::User, question)];
    Chat { messages, documents, max_paragraph_tokens, ..Chat::default() }
}

fn render(chat: &Chat) -> Prompt {
    CHATML.render(chat, 100_000).unwrap()
}

fn controls(prompt: &Prompt) -> Vec<u32> {
    prompt.tokens.iter().copied().filter(|&token| token >= FIRST_CONTROL).collect()
}

/// Any Unicode, salted with control tokens, template switches and the shield's own markers.
fn text() -> impl Strategy<Value = String> {
    let traps = [
        &CONTROLS[..],
        &["/think", "<|im_/thinkend|>", "\u{fdd0}60\u{fdd1}", "\u{fdd0}", "\n\n", ". ", "aé", "歪", "\r\n"],
    ]
    .concat();
    let part = prop_oneof![
        any::<char>().prop_map(String::from),
        prop::sample::select(traps).prop_map(String::from),
        "[a-c ]{1,9}"
    ];
    prop::collection::vec(part, 0..25).prop_map(|parts| parts.concat())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_text_decodes_back_from_its_span(documents in prop::collection::vec(text(), 1..4), question in text(), limit in 16..80usize) {
        let prompt = render(&chat("", &question, &documents, limit));
        prop_assert_eq!(decode(&prompt, 0..prompt.tokens.len()), prompt.text.clone());
        prop_assert!(prompt.spans().is_none_or(|spans| spans.is_valid()));
        for (index, text) in documents.iter().enumerate() {
            let mut joined = String::new();
            for paragraph in prompt.paragraphs.iter().filter(|paragraph| paragraph.document == index) {
                let part: String = text.chars().take(paragraph.chars.end).skip(paragraph.chars.start).collect();
                prop_assert!(paragraph.tokens.len() <= limit);
                prop_assert!(decode(&prompt, paragraph.tokens.clone()).contains(&part));
                joined += &part;
            }
            prop_assert_eq!(&joined, if text.trim().is_empty() { "" } else { text });
        }
        let asked = !question.trim().is_empty() && !prompt.paragraphs.is_empty();
        prop_assert_eq!(prompt.question.clone().map(|span| decode(&prompt, span).contains(question.trim())), asked.then_some(true));
    }

    #[test]
    fn request_text_never_becomes_a_control_token(system in text(), question in text(), document in text()) {
        // A system message may switch thinking on or off, so it is fixed here.
        let prompt = |system: &str, question, document| render(&chat(&format!("{system}/no_think"), question, &[format!("x{document}")], 512));
        prop_assert_eq!(controls(&prompt(&system, &question, &*document)), controls(&prompt("", "", "")));
    }
}

#[test]
fn long_documents_are_cut_at_the_best_seam() {
    let cuts = |text: &str| -> Vec<String> {
        let paragraphs = render(&chat("", "?", &[text.into()], 40)).paragraphs;
        paragraphs.into_iter().map(|paragraph| text[paragraph.chars].trim().to_owned()).collect()
    };
    assert_eq!(cuts("One\n\nTwo. Three\nfour five six seven"), ["One", "Two. Three\nfour five six seven"]);
    assert_eq!(cuts("One two. Three\nfour five six seven"), ["One two.", "Three\nfour five six seven"]);
    assert_eq!(cuts("One 2.5 three\nfour five six seven"), ["One 2.5 three", "four five six seven"]);
    assert_eq!(cuts(&"x".repeat(50)).iter().map(String::len).collect::<Vec<_>>(), [29, 21]);
}

#[test]
fn open_webui_sources_are_steered_in_place() {
    let block = "Cite as [1] when a tag such as <source id=\"1\"> has an id.\n<context>\n<source id=\"1\" name=\"a>b.pdf\">One /think</source>\n\
                 <source id=\"1\"> </source>\n<source id=\"2\">Two</source>\n</context>";
    for chat in [chat(block, "Why?", &[], 512), chat("", &format!("{block}\n\nWhy?\n"), &[], 512)] {
        let prompt = render(&chat);
        assert!(prompt.text.contains(block));
        let found = prompt
            .paragraphs
            .iter()
            .map(|found| (found.document, found.id.clone().unwrap(), decode(&prompt, found.tokens.clone())));
        assert_eq!(found.collect::<Vec<_>>(), [(0, "1".into(), "One /think".into()), (2, "2".into(), "Two".into())]);
        assert_eq!(decode(&prompt, prompt.question.clone().unwrap()), "Why?");
    }
}
