use super::*;

fn call(journal: &Journal, number: u64) {
    journal.label_next([number; 3]);
    journal.begin();
    journal.end();
}

fn numbers(journal: &Journal, most: usize) -> Vec<u64> {
    Vec::from_iter(journal.latest(most).entries.iter().map(|it| it.number))
}

#[test]
fn it_keeps_the_latest_numbered_calls() {
    let journal = Journal::new();
    call(&journal, 0);
    assert_eq!((journal.number(), numbers(&journal, 9)), (None, vec![]));
    journal.start_numbering();
    (1..=3).for_each(|number| call(&journal, number));
    assert_eq!(numbers(&journal, 9), [1, 2, 3]);
    (4..=2000).for_each(|number| call(&journal, number));
    assert_eq!(numbers(&journal, 2), [1999, 2000]);
    assert_eq!(numbers(&journal, usize::MAX), Vec::from_iter(1490..=2000));

    journal.end();
    journal.begin();
    let entries = journal.latest(2).entries;
    assert!(entries[0].duration.is_some() && entries[1].duration.is_none());
    assert_eq!(journal.number(), Some(2001));
}

#[test]
fn a_reader_never_sees_a_call_that_is_being_overwritten() {
    let journal = Journal::new();
    journal.start_numbering();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (1..=3_000_000).for_each(|number| call(&journal, number)));
        let mut seen = 0;
        while !writer.is_finished() || seen == 0 {
            let entries = journal.latest(CAPACITY).entries;
            assert!(entries.iter().all(|it| it.label == [it.number; 3]));
            seen += entries.len();
        }
    });
}
