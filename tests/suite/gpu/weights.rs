//! Weights that go from one GPU's memory to another's.

use tensorverbs::weights::{Selection, Shard, Targets, WeightSet};
use tensorverbs::{Link, WeightSubscriber, bf16};

use super::Pair;
use crate::support::Job;
use crate::support::model::noises;

with_a_gpu!(rows_become_columns_of_another_type_and_are_relayed);

fn rows_become_columns_of_another_type_and_are_relayed(link: Link) {
    const WHOLE: [usize; 2] = [400, 600];
    Job::new(link, 2).run(|group| {
        let Pair {
            group,
            rank,
            device,
            ..
        } = Pair::new(group);
        let values = noises(0, 0, WHOLE[0] * WHOLE[1]);
        let rows = device
            .tensor_from(&values[rank * 200 * 600..][..200 * 600], [200, 600])
            .unwrap();
        let mut publisher = group.weight_publisher("policy").unwrap();
        let shard = Shard::new("w", &rows).of_whole(WHOLE, [rank * 200, 0]);
        publisher.publish(&WeightSet::new().shard(shard)).unwrap();

        let subscriber =
            WeightSubscriber::new(&device, publisher.leader().address().unwrap(), "policy");
        let mut subscriber = subscriber
            .unwrap()
            .relay(true)
            .in_job("both", rank, 2)
            .unwrap();
        let mut columns = device.zeros::<bf16>([400, 500]).unwrap();
        let selection = Selection::new("w").of_whole(WHOLE, [0, 100]);
        subscriber
            .update(&mut Targets::new().fill(&mut columns, [selection]))
            .unwrap();
        let expected = values
            .chunks(600)
            .flat_map(|row| &row[100..])
            .map(|&it| bf16::from_f32(it));
        assert!(columns.to_vec::<bf16>().unwrap().into_iter().eq(expected));
        group.barrier().unwrap();
    });
}
