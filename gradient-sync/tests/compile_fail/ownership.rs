//! What must not compile, with each error's code on its line. `cargo xtask test compile-fail` checks it.

use gradient_sync::*;
use tensor_transport::Tensor;

fn a_collective_has_its_tensors_to_itself(group: &Group, tensors: [Tensor; 4]) {
    let [reduced, blocking, mut own, all] = tensors;
    group.start_all_reduce(reduced, ReduceOp::Sum);
    reduced.as_bytes(); //~ E0382
    group.all_reduce_tensor(blocking, ReduceOp::Sum);
    blocking.as_bytes(); //~ E0382
    group.start_all_gather(own, all, Parts::Even);
    own.as_bytes_mut(); //~ E0382
    all.as_bytes(); //~ E0382
}

fn only_a_call_that_blocks_takes_borrowed_memory(group: &Group, values: &mut [f32], tensor: &mut Tensor) {
    group.start_all_reduce(values, ReduceOp::Sum); //~ E0308
    group.start_broadcast(tensor, 0); //~ E0308
}

fn an_input_is_not_the_output(group: &Group, values: &mut [f32]) {
    group.all_gather(&values[..1], values, Parts::Even); //~ E0502
}

fn weights_do_not_outlive_a_step(server: &mut ParameterServer) {
    let weights = server.weights().unwrap().get("w").unwrap();
    server.step(); //~ E0502
    weights[0];
}

fn neither_half_of_a_split_outlives_a_step(server: &mut ParameterServer) {
    let (weights, _) = server.split().unwrap();
    server.step(); //~ E0499
    weights.get("w");
    let (_, mut gradients) = server.split().unwrap();
    server.step(); //~ E0499
    gradients.get_mut("w");
}

fn weights_do_not_outlive_a_load_or_their_server(mut server: ParameterServer) {
    let weights = server.weights().unwrap();
    server.load("checkpoint"); //~ E0502
    server.into_buffers(); //~ E0505
    weights.get("w");
}

fn only_a_step_writes_weights(weights: Weights<'_>) {
    weights.get("w").unwrap()[0] = 1.0; //~ E0594
}

fn gradients_do_not_outlive_their_mark(mut gradients: Gradients<'_>) {
    let travelling = gradients.get_mut("w").unwrap();
    gradients.mark_ready("w"); //~ E0499
    travelling[0] = 1.0;
}

fn a_part_does_not_outlive_its_handing_out(server: &mut ParameterServer) {
    let part = server.own_part("w").unwrap().unwrap();
    server.hand_out_weights(); //~ E0499
    part.weights[0] = 1.0;
}

fn a_server_has_its_buffers_to_itself(builder: ServerBuilder<'_, f32>, mut weights: Tensor, gradients: Tensor) {
    builder.buffers(weights, gradients, [("w", [1])]);
    weights.as_bytes_mut(); //~ E0382
    gradients.as_bytes(); //~ E0382
}
