//! Messages that cross nodes.

use super::*;

#[test]
fn messages_reach_each_subscriber_once_and_in_order() {
    let mut cluster = start_cluster(2, 1);
    let subscribe = |cluster: &Cluster, index| {
        let mut client = cluster.connect(index);
        client.assert_reply("SUBSCRIBE news", "['subscribe', 'news', 1]");
        client
    };
    let mut subscribers = Vec::from_iter((0..4).map(|index| subscribe(&cluster, index)));
    // `bar` is in the shard of nodes 0 and 2.
    for index in [0, 2] {
        subscribers[index].wait_for_reply("SSUBSCRIBE bar", "['ssubscribe', 'bar', 1]");
    }
    for publisher_index in [0, 2] {
        let mut publisher = cluster.connect(publisher_index);
        publisher.call_pipeline((0..100).flat_map(|number| {
            [format!("SPUBLISH bar {number}"), format!("PUBLISH news \"{number}\\x00\"")]
        }));
        for (index, subscriber) in subscribers.iter_mut().enumerate() {
            for number in 0..100 {
                if index % 2 == 0 {
                    subscriber.assert_next_reply(&format!("['smessage', 'bar', '{number}']"));
                }
                assert_eq!(subscriber.receive().as_list().unwrap()[2], Value::bulk(format!("{number}\0")));
            }
        }
    }

    cluster.nodes[3].restart();
    cluster.wait_until_stable();
    subscribers[3] = subscribe(&cluster, 3);
    cluster.connect(0).assert_reply("PUBLISH news last", "1");
    subscribers.iter_mut().for_each(|subscriber| subscriber.assert_next_reply("['message', 'news', 'last']"));
}
