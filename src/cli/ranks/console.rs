//! Puts the output of all ranks into one stream, with each line behind its rank's number.

/// One of a rank's two streams.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Source {
    pub rank: usize,
    pub is_error: bool,
}

/// A line that has been shown, and has no newline yet.
struct OpenLine {
    source: Source,
    /// Whether a `\r` has gone back to its start, as in a progress bar.
    is_redrawn: bool,
    is_at_start: bool,
}

#[derive(Default)]
pub struct Console {
    open: Option<OpenLine>,
}

impl Console {
    /// What to write for `bytes`. No rank's text ever continues another's.
    pub fn render(&mut self, source: Source, bytes: &[u8]) -> Vec<u8> {
        let mut text = Vec::new();
        for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
            let was_redrawn = self.open.as_ref().is_some_and(|line| line.is_redrawn);
            let is_only_an_end = matches!(piece, b"\r" | b"\n");
            let needs_prefix = match self.open.take() {
                Some(line) if line.source == source => line.is_at_start && !is_only_an_end,
                // One bar may be drawn over another.
                Some(line) if line.is_redrawn && piece == b"\r" => false,
                Some(line) if line.is_at_start && piece.ends_with(b"\r") => true,
                Some(_) => {
                    text.push(b'\n');
                    piece != b"\r"
                }
                None => piece != b"\r",
            };
            if needs_prefix {
                text.extend(format!("[rank {}] ", source.rank).bytes());
            }
            text.extend(piece);
            let is_at_start = piece.ends_with(b"\r");
            self.open = (!piece.ends_with(b"\n")).then_some(OpenLine {
                source,
                is_redrawn: was_redrawn || is_at_start,
                is_at_start,
            });
        }
        text
    }

    /// What to write when `source` has ended.
    pub fn finish(&mut self, source: Source) -> &'static [u8] {
        match self.open.take_if(|line| line.source == source) {
            Some(_) => b"\n",
            None => b"",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_and_every_redrawing_has_its_own_ranks_prefix() {
        for (writes, expected) in [
            (&[(0, "a\n\nb\r\n")][..], "0:a\n0:\n0:b\r\n"),
            (&[(0, "a"), (0, "b\n")], "0:ab\n"),
            (&[(0, "a"), (1, "b\n"), (0, "c\n")], "0:a\n1:b\n0:c\n"),
            (&[(0, "\r1%"), (0, "\r2%"), (0, "\n")], "\r0:1%\r0:2%\n"),
            (&[(0, "\r1%"), (1, "\r2%")], "\r0:1%\r1:2%"),
            (&[(0, "1%\r"), (1, "2%\r")], "0:1%\r1:2%\r"),
            (&[(0, "\r1%"), (1, "a\n")], "\r0:1%\n1:a\n"),
            (&[(0, "a"), (1, "\r1%")], "0:a\n\r1:1%"),
        ] {
            let mut console = Console::default();
            let render = |&(rank, text): &(usize, &str)| {
                let is_error = false;
                console.render(Source { rank, is_error }, text.as_bytes())
            };
            let text = String::from_utf8(writes.iter().flat_map(render).collect()).unwrap();
            assert_eq!(text.replace("[rank ", "").replace("] ", ":"), expected);
        }
    }
}
