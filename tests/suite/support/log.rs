//! What the libraries tell `tracing` in this process.

use std::fmt::{Debug, Write};
use std::sync::Mutex;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

static TEXT: Mutex<String> = Mutex::new(String::new());

pub fn record() {
    tracing::subscriber::set_global_default(Recorder).unwrap();
}

pub fn recorded() -> String {
    TEXT.lock().unwrap().clone()
}

struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = TEXT.lock().unwrap();
        event.record(&mut |_: &Field, value: &dyn Debug| writeln!(text, "{value:?}").unwrap());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
