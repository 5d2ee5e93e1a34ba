//! Prints what the libraries and the simulation log, with the virtual time. It changes no schedule.

use std::fmt::{Debug, Write};
use std::sync::Mutex;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// The fields of each span so far.
#[derive(Default)]
struct Printer(Mutex<Vec<String>>);

pub fn start() {
    tracing::subscriber::set_global_default(Printer::default()).expect("there is no other");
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
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let (mut spans, mut fields) = (self.0.lock().unwrap(), String::new());
        span.record(&mut write_into(&mut fields));
        spans.push(fields);
        Id::from_u64(spans.len() as u64)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = crate::os::whereabouts();
        event.record(&mut write_into(&mut line));
        if let Some(span) = event.parent() {
            line += &self.0.lock().unwrap()[span.into_u64() as usize - 1];
        }
        eprintln!("{line}");
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
