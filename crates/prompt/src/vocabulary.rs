//! The tokenizer, with control tokens placed by the caller and never found in text.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};

use tokenizers::normalizer::Range::Original;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{
    AddedToken, Encoding, Model, ModelWrapper, Normalizer, NormalizerWrapper, OffsetType, PreTokenizedString,
    PreTokenizer, Token, Tokenizer,
};

use crate::{ModelFiles, PromptError};

type Result<T, E = tokenizers::Error> = std::result::Result<T, E>;

/// A control token, and the bytes of a text that it stands for.
pub type Control = (u32, Range<usize>);

pub struct Vocabulary {
    tokenizer: Tokenizer,
    added: Vec<(u32, AddedToken)>,
    finder: AhoCorasick,
    /// Each token's text, which may be part of a character.
    bytes: Vec<Vec<u8>>,
    longest: usize,
    special: HashSet<u32>,
    /// Whether encoding puts a space before a text, which decoding then drops.
    pub adds_space: bool,
    /// The token that the tokenizer starts a raw text with.
    pub begin: Option<u32>,
}

impl Vocabulary {
    /// `size` is the model's number of logits, which may include padding.
    pub fn load(files: &ModelFiles, size: usize) -> Result<Self> {
        let (mut tokenizer, config) = (Tokenizer::from_bytes(&files.tokenizer.0)?, &files.tokenizer_config);
        tokenizer.with_truncation(None)?.with_padding(None);
        let sentencepiece = matches!(tokenizer.get_model(), ModelWrapper::BPE(bpe) if bpe.byte_fallback);
        let adds_space = sentencepiece && config["add_prefix_space"] != false;
        let class = config["tokenizer_class"].as_str().unwrap_or_default();
        if sentencepiece && files.config["model_type"] == "llama" && class.starts_with("LlamaTokenizer") {
            // transformers builds Llama 2's pipeline from the config, whatever tokenizer.json says.
            let scheme = match (adds_space, config["legacy"] == true) {
                (false, _) => PrependScheme::Never,
                (true, false) => PrependScheme::First,
                (true, true) => PrependScheme::Always,
            };
            tokenizer
                .with_normalizer(None::<NormalizerWrapper>)?
                .with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
        }

        let added: Vec<_> = tokenizer.get_added_tokens_decoder().into_iter().collect();
        let (mut bytes, alphabet) = (vec![Vec::new(); size], byte_alphabet());
        for (text, id) in tokenizer.get_vocab(false) {
            let slot = bytes.get_mut(id as usize).ok_or("it has more tokens than the model")?;
            *slot = match (sentencepiece, text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'))) {
                (true, Some(hex)) => vec![u8::from_str_radix(hex, 16)?],
                (true, None) => text.replace('▁', " ").into_bytes(),
                (false, _) => {
                    text.chars().map(|c| alphabet.get(&c).copied()).collect::<Option<_>>().unwrap_or(text.into())
                }
            };
        }
        // Some tokenizers add a padding token that their model has no row for.
        let added: Vec<_> = added.into_iter().filter(|(id, _)| (*id as usize) < size).collect();
        added.iter().for_each(|(id, token)| bytes[*id as usize] = token.content.clone().into());
        let finder =
            AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(added.iter().map(|a| &a.1.content))?;
        let probe = tokenizer.encode("a", true)?;
        Ok(Self {
            begin: (probe.get_special_tokens_mask().first() == Some(&1)).then(|| probe.get_ids()[0]),
            longest: bytes.iter().map(Vec::len).max().unwrap_or(1),
            special: added.iter().filter(|(_, token)| token.special).map(|&(id, _)| id).collect(),
            tokenizer,
            added,
            finder,
            bytes,
            adds_space,
        })
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn bytes(&self, token: u32) -> &[u8] {
        &self.bytes[token as usize]
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.special.contains(&token)
    }

    pub fn added_id(&self, text: &str) -> Option<u32> {
        self.added.iter().find(|(_, token)| token.content == text).map(|&(id, _)| id)
    }

    /// The added tokens that steer a model, marked special or not. The rest are ordinary words or spacing.
    pub fn control_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        let is_word = |text: &str| text.starts_with(|c: char| c.is_alphanumeric() || c.is_whitespace());
        let controls = self.added.iter().filter(move |(_, token)| token.special || !is_word(&token.content));
        controls.map(|(id, token)| (*id, token.content.as_str()))
    }

    /// The added tokens written in a trusted text.
    pub fn find_controls(&self, text: &str) -> Vec<Control> {
        let mut done = 0;
        let controls = self.finder.find_iter(text).map(|found| {
            let (id, token) = &self.added[found.pattern()];
            let start = if token.lstrip { text[..found.start()].trim_end().len() } else { found.start() };
            let end = if token.rstrip { text.len() - text[found.end()..].trim_start().len() } else { found.end() };
            (*id, start.max(std::mem::replace(&mut done, end))..end)
        });
        controls.filter(|(_, bytes)| !bytes.is_empty()).collect()
    }

    /// Encodes `text` with the given control tokens and no others. Offsets are in bytes.
    pub fn encode(&self, text: &str, controls: &[Control]) -> Result<Encoding, PromptError> {
        self.try_encode(text, controls)
            .map_err(|error| PromptError::invalid("messages", format!("cannot tokenize: {error}")))
    }

    fn try_encode(&self, text: &str, controls: &[Control]) -> Result<Encoding> {
        let mut whole = PreTokenizedString::from(text);
        whole.split(|_, whole| {
            let (mut parts, mut done) = (Vec::new(), 0);
            for (id, bytes) in controls {
                parts.push((done..bytes.start, None));
                parts.push((bytes.clone(), Some(vec![Token::new(*id, String::new(), (0, bytes.len()))])));
                done = bytes.end;
            }
            parts.push((done..text.len(), None));
            let parts = parts.into_iter().filter(|(bytes, _)| !bytes.is_empty());
            parts
                .map(|(bytes, token)| Ok((whole.slice(Original(bytes)).ok_or("a cut inside a character")?, token)))
                .collect::<Result<Vec<_>>>()
        })?;
        if let Some(normalizer) = self.tokenizer.get_normalizer() {
            whole.normalize(|part| normalizer.normalize(part))?;
        }
        if let Some(pre_tokenizer) = self.tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut whole)?;
        }
        whole.tokenize(|part| self.tokenizer.get_model().tokenize(part.get()))?;
        whole.into_encoding(None, 0, OffsetType::Byte)
    }

    /// Refuses texts far past `context` tokens after reading little more than that of them.
    /// Control tokens in `trusted` texts count as one token each.
    pub fn refuse_oversized(&self, texts: &[&str], trusted: bool, context: usize) -> Result<(), PromptError> {
        const SLICE: usize = 32 << 10;
        if texts.iter().map(|text| text.len()).sum::<usize>() <= 8 * context {
            return Ok(());
        }
        let mut tokens = 0;
        for &(mut text) in texts {
            while !text.is_empty() {
                let slice;
                (slice, text) = text.split_at(text.floor_char_boundary(SLICE));
                let controls = if trusted { self.find_controls(slice) } else { Vec::new() };
                // A cut word can count double. And a tokenizer may drop bytes, which must not make them free.
                tokens += self.encode(slice, &controls)?.len().saturating_sub(2).max(slice.len() / self.longest);
                if tokens >= context {
                    return Err(PromptError::TooLong { tokens, exact: false });
                }
            }
        }
        Ok(())
    }
}

/// Byte-level BPE writes each byte as a printable character: itself if it is one, or else the next from U+0100 on.
fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, rest): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(rest)).collect()
}
