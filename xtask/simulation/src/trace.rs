//! Prints what the libraries and the simulation log, with the virtual time. It changes no schedule.
//!
//! Printed or not, what groups log goes to the [witness](crate::elastic::witness).

use std::fmt::{Debug, Write};
use std::sync::Mutex;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::elastic::witness;

struct Printer {
    is_on: bool,
    /// The fields of each so far.
    spans: Mutex<Vec<String>>,
}

pub fn start(is_on: bool) {
    let spans = Mutex::default();
    tracing::subscriber::set_global_default(Printer { is_on, spans }).expect("there is no other");
}

fn write_into(line: &mut String) -> impl FnMut(&Field, &dyn Debug) {
    move |field, value| {
        let _ = match field.name() {
            "message" => write!(line, " {value:?}"),
            name => write!(line, " {name}={value:?}"),
        };
    }
}

impl Subscriber for Printer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.is_on || witness::hears(metadata)
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let (mut spans, mut fields) = (self.spans.lock().unwrap(), String::new());
        span.record(&mut write_into(&mut fields));
        spans.push(fields);
        Id::from_u64(spans.len() as u64)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = crate::os::whereabouts();
        event.record(&mut write_into(&mut line));
        if let Some(span) = event.parent() {
            line += &self.spans.lock().unwrap()[span.into_u64() as usize - 1];
        }
        if self.is_on {
            eprintln!("{line}");
        }
        if witness::hears(event.metadata()) {
            witness::note(event);
        }
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
