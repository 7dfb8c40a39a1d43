//! Guesses the next tokens by finding the latest ones earlier in the text, since answers mostly quote their documents.
//!
//! Decode is bound by reading the weights, so a few guesses are checked for little more than the cost of one token.
//! Each token is still sampled from the model's own logits: a guess saves time and changes nothing.

const SHORTEST_MATCH: usize = 3;
const LONGEST_MATCH: usize = 16;

pub struct Drafter {
    /// The match that a draft needs. Misses lengthen it, and hits shorten it.
    needed: usize,
}

impl Default for Drafter {
    fn default() -> Self {
        Self { needed: SHORTEST_MATCH }
    }
}

impl Drafter {
    /// What followed the longest, latest earlier match of the end of `tokens`. A longer match earns a longer draft.
    pub fn draft<'a>(&self, tokens: &'a [u32], at_most: usize) -> &'a [u32] {
        let matched = |end: usize| {
            tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
        };
        match (1..tokens.len()).map(|end| (matched(end), end)).max() {
            Some((length, end)) if length >= self.needed => {
                &tokens[end..tokens.len().min(end + at_most.min(length - 1))]
            }
            _ => &[],
        }
    }

    pub fn learn(&mut self, hit: bool) {
        self.needed = (if hit { self.needed - 1 } else { self.needed + 1 }).clamp(SHORTEST_MATCH, LONGEST_MATCH);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_follow_the_longest_match_and_back_off() {
        let tokens = [1, 2, 3, 4, 5, 6, 7, 8, 0, 2, 3, 4, 9, 1, 2, 3, 4];
        let mut drafter = Drafter::default();
        assert_eq!((drafter.draft(&tokens, 9), drafter.draft(&tokens, 2)), (&[5, 6, 7][..], &[5, 6][..]));
        [false, false].into_iter().for_each(|hit| drafter.learn(hit));
        assert!(drafter.draft(&tokens, 9).is_empty());
        drafter.learn(true);
        assert_eq!(drafter.draft(&tokens, 9), [5, 6, 7]);
    }
}
