//! Buffers that are paired once and written many times.

use tensor_transport::{ConnectionError, ErrorKind, Link};

use crate::support::*;

on_every_link!(
    simulated too:
    a_held_buffer_is_not_overwritten,
    one_queue_names_peer_and_buffer,
    one_source_goes_to_many_readers,
    a_pair_ends_from_either_side
);

fn a_held_buffer_is_not_overwritten(link: Link) {
    let (writer, reader) = pair(link);
    for len in [0, SMALL, LARGE] {
        // The writes come first, and wait for the pair.
        let writes =
            Vec::from_iter((0..4).map(|seed| {
                writer.write_paired(&[reader.peer()], "x", patterned(&writer, len, seed))
            }));
        let buffer = reader
            .pair(writer.peer(), "x", reader.zeros::<u8>([len]).unwrap())
            .unwrap();
        for seed in 0..4 {
            let unseen = reader.next_arrival();
            eventually(|| unseen.is_finished());
            drop(unseen);
            let arrival = reader.next_arrival().wait().unwrap();
            sync(&reader, &writer);
            assert!(writes.get(seed + 1).is_none_or(|next| !next.is_finished()));
            assert_pattern(arrival.tensor(), len, seed);
        }
        writes
            .into_iter()
            .for_each(|write| drop(write.wait().unwrap()));
        assert_pattern(&buffer.close().wait().unwrap(), len, 3);
        sync(&reader, &writer);
    }
}

fn one_queue_names_peer_and_buffer(link: Link) {
    let (reader, writers) = (node(link), [node(link), node(link)]);
    let ends = [(0, "a"), (0, "b"), (1, "a"), (1, "b")];
    let parts = reader
        .zeros::<u8>([4000])
        .unwrap()
        .split(&[1000; 4])
        .unwrap();
    let _pairs =
        Vec::from_iter(ends.iter().zip(parts).map(|(&(writer, name), part)| {
            reader.pair(writers[writer].peer(), name, part).unwrap()
        }));
    assert_fails!(
        reader.pair(writers[0].peer(), "a", patterned(&reader, 1, 0)),
        ErrorKind::Duplicate { .. }
    );

    for round in 0..3 {
        for (seed, &(writer, name)) in ends.iter().enumerate() {
            writers[writer]
                .write_paired(
                    &[reader.peer()],
                    name,
                    patterned(&writers[writer], 1000, round + seed),
                )
                .wait()
                .unwrap();
        }
        writers[1].notify(reader.peer(), b"control").wait().unwrap();
        let arrivals = [(); 4].map(|()| reader.next_arrival().wait().unwrap());
        for (seed, &(writer, name)) in ends.iter().enumerate() {
            let its = arrivals
                .iter()
                .find(|it| (it.peer(), it.name()) == (writers[writer].peer(), name));
            assert_pattern(its.unwrap().tensor(), 1000, round + seed);
        }
        assert_eq!(reader.next_notice().wait().unwrap().bytes(), b"control");
    }
}

fn one_source_goes_to_many_readers(link: Link) {
    let (writer, readers) = (node(link), [node(link), node(link)]);
    let _pairs = readers.each_ref().map(|reader| {
        reader
            .pair(writer.peer(), "w", reader.zeros::<u8>([LARGE]).unwrap())
            .unwrap()
    });
    let mut source = writer
        .write_paired(&[], "w", writer.zeros::<u8>([LARGE]).unwrap())
        .wait()
        .unwrap();
    for seed in 0..3 {
        fill(source.as_bytes_mut().unwrap(), seed);
        source = writer
            .write_paired(&readers.each_ref().map(|reader| reader.peer()), "w", source)
            .wait()
            .unwrap();
        readers.iter().for_each(|reader| {
            assert_pattern(reader.next_arrival().wait().unwrap().tensor(), LARGE, seed)
        });
    }
}

fn a_pair_ends_from_either_side(link: Link) {
    let (writer, reader) = pair(link);
    let write =
        |len, seed| writer.write_paired(&[reader.peer()], "x", patterned(&writer, len, seed));
    let buffer = reader
        .pair(writer.peer(), "x", reader.zeros::<u8>([SMALL]).unwrap())
        .unwrap();
    assert_fails!(write(SMALL + 1, 0).wait(), ErrorKind::Mismatch { .. });
    write(SMALL, 1).wait().unwrap();
    assert_fails!(write(SMALL, 2).timeout(BRIEF).wait(), ErrorKind::Timeout(_));
    let waiting = write(SMALL, 3);
    assert_pattern(&buffer.close().wait().unwrap(), SMALL, 1);
    assert_fails!(waiting.wait(), ErrorKind::LeaseEnded);

    // A buffer that an arrival still shows is not handed back to be written.
    let buffer = reader
        .pair(writer.peer(), "x", reader.zeros::<u8>([SMALL]).unwrap())
        .unwrap();
    write(SMALL, 4).wait().unwrap();
    let arrival = reader.next_arrival().wait().unwrap();
    assert!(
        assert_fails!(buffer.close().timeout(BRIEF).wait(), ErrorKind::StillInUse)
            .into_tensor()
            .is_none()
    );
    assert_pattern(arrival.tensor(), SMALL, 4);

    let buffer = reader
        .pair(writer.peer(), "x", reader.zeros::<u8>([SMALL]).unwrap())
        .unwrap();
    write(SMALL, 6).wait().unwrap();
    let (arrival, closing) = (reader.next_arrival().wait().unwrap(), buffer.close());
    std::thread::sleep(12 * BRIEF);
    drop(arrival);
    assert_pattern(&closing.wait().unwrap(), SMALL, 6);

    // The last write of a writer that leaves is still delivered.
    let buffer = reader
        .pair(writer.peer(), "x", reader.zeros::<u8>([SMALL]).unwrap())
        .unwrap();
    drop(write(SMALL, 5));
    writer.close().unwrap();
    assert_pattern(reader.next_arrival().wait().unwrap().tensor(), SMALL, 5);
    let failure = assert_fails!(
        reader.next_arrival().wait(),
        ErrorKind::Connection(ConnectionError::Closed)
    );
    assert_eq!(failure.error().peer(), Some(writer.peer()));
    assert_pattern(&buffer.close().wait().unwrap(), SMALL, 5);
}
