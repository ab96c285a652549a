//! Step 1: rank 0 sends a pipeline message to rank 1.

use elastic_buffer::{ElasticBuffer, Group, Host, HostStream, Pipeline};

use crate::Outcome;

pub fn run(group: &Group) -> Outcome {
    let pipeline = Pipeline::new(1024, 4); // messages of up to 1,024 bytes, and 4 in flight
    let buffer = ElasticBuffer::builder(group).pipeline(pipeline).build(Host::new())?;
    let stream = HostStream::new();

    if buffer.rank() == 0 {
        buffer.pp_send(&[1f32, 2.0, 3.0], 1, &stream)?;
        buffer.synchronize(&stream)?;
    } else {
        let mut message = [0f32; 3];
        buffer.pp_recv(&mut message, 0, &stream)?;
        buffer.synchronize(&stream)?;
        assert_eq!(message, [1.0, 2.0, 3.0]);
        println!("rank 1 received {message:?}");
    }
    Ok(())
}
