//! What the libraries tell `tracing` in this process.

use std::fmt::{Debug, Write};
use std::sync::Mutex;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

static TEXT: Mutex<String> = Mutex::new(String::new());

pub fn record() {
    record_from(Level::TRACE);
}

pub fn record_from(level: Level) {
    on_each(level, |event| *TEXT.lock().unwrap() += event);
}

pub fn recorded() -> String {
    TEXT.lock().unwrap().clone()
}

/// Gives `action` each event, with a line for each of its values, on the thread that it came from.
pub fn on_each(level: Level, action: impl Fn(&str) + Send + Sync + 'static) {
    tracing::subscriber::set_global_default(Listener(level, action)).unwrap();
}

struct Listener<F>(Level, F);

impl<F: Fn(&str) + 'static> Subscriber for Listener<F> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| writeln!(text, "{value:?}").unwrap());
        self.1(&text);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
