// The benchmark's Go contender: Apache's push consumer doing the tally plugin's work. It keeps printing how many
// messages it has handled and their sum. Its arguments are the name server, the group and the topic.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"sync/atomic"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/rlog"
	"github.com/tidwall/gjson"
)

func main() {
	nameServer, group, topic := os.Args[1], os.Args[2], os.Args[3]
	rlog.SetLogLevel("fatal")
	client, err := rocketmq.NewPushConsumer(
		consumer.WithNsResolver(primitive.NewPassthroughResolver([]string{nameServer})),
		consumer.WithGroupName(group),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset),
		consumer.WithPullBatchSize(32),
		consumer.WithConsumeMessageBatchMaxSize(32),
		consumer.WithPullThresholdForQueue(4096),
		consumer.WithConsumeConcurrentlyMaxSpan(65535),
	)
	check(err)
	var handled, cents atomic.Int64
	handle := func(_ context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		for _, message := range messages {
			// Several times as fast as encoding/json, so that the parser does not hold the client back.
			cents.Add(gjson.GetBytes(message.Body, "cents").Int())
		}
		handled.Add(int64(len(messages)))
		return consumer.ConsumeSuccess, nil
	}
	check(client.Subscribe(topic, consumer.MessageSelector{}, handle))
	check(client.Start())
	for range time.Tick(20 * time.Millisecond) {
		fmt.Println(handled.Load(), cents.Load())
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
