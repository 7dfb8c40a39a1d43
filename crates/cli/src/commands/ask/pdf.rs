//! The text of a PDF's pages.

use anyhow::{Context, Result, anyhow, ensure};
use pdf_extract::content::{Content, Operation};
use pdf_extract::{Dictionary, Document, Object, PlainTextOutput, Stream, output_doc_page};

pub struct Pdf {
    pub pages: Vec<String>,
    /// Whether a font does not say which characters it draws, so that its text is lost.
    pub has_unmapped_font: bool,
}

pub fn read(bytes: &[u8]) -> Result<Pdf> {
    // The library panics on what it does not know.
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let pdf = std::panic::catch_unwind(|| extract(bytes));
    std::panic::set_hook(hook);
    pdf.ok().context("its text cannot be extracted; export it as text")?
}

fn is(dictionary: &Dictionary, subtype: &[u8]) -> bool {
    dictionary.get(b"Subtype").and_then(Object::as_name).is_ok_and(|name| name == subtype)
}

fn extract(bytes: &[u8]) -> Result<Pdf> {
    let mut document = Document::load_mem(bytes).map_err(|error| anyhow!("it is not a readable PDF: {error}"))?;
    ensure!(!document.is_encrypted(), "it needs a password");
    let drawn: std::collections::HashSet<_> =
        document.page_iter().flat_map(|page| document.get_page_contents(page)).collect();
    for (id, object) in &mut document.objects {
        if let Object::Stream(stream) = object
            && (drawn.contains(id) || is(&stream.dict, b"Form"))
        {
            spell_out_new_lines(stream);
        }
    }
    let page = |number: u32| {
        let mut text = String::new();
        let done = output_doc_page(&document, &mut PlainTextOutput::new(&mut text), number);
        done.map(|()| text.trim().to_owned()).map_err(|error| anyhow!("page {number}: {error}"))
    };
    let mut dictionaries = document.objects.values().filter_map(|object| object.as_dict().ok());
    let has_unmapped_font = dictionaries.any(|font| is(font, b"Type0") && !font.has(b"ToUnicode"));
    Ok(Pdf { pages: document.get_pages().into_keys().map(page).collect::<Result<_>>()?, has_unmapped_font })
}

/// The operators `'` and `"` start a line and show text on it. The library would skip both.
fn spell_out_new_lines(stream: &mut Stream) -> Option<()> {
    let is_short = |operation: &Operation| matches!(&*operation.operator, "'" | "\"");
    let operations = Content::decode(&stream.get_plain_content().ok()?).ok()?.operations;
    operations.iter().find(|operation| is_short(operation))?;
    let spell = |mut operation: Operation| match is_short(&operation) {
        true => {
            vec![Operation::new("T*", Vec::new()), Operation::new("Tj", operation.operands.pop().into_iter().collect())]
        }
        false => vec![operation],
    };
    stream.set_plain_content(
        Content { operations: operations.into_iter().flat_map(spell).collect::<Vec<_>>() }.encode().ok()?,
    );
    Some(())
}
