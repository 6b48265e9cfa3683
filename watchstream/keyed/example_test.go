package keyed_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/keyed"
)

func Example() {
	d, err := keyed.New(keyed.Config[string]{
		Handle: func(_ context.Context, key, phase string) error {
			fmt.Println(key, phase)
			return nil
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, phase := range []string{"pending", "running", "done"} {
		if err := d.Submit(context.Background(), "/jobs/backup", phase); err != nil {
			log.Fatal(err)
		}
	}

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	left, err := d.Stop(ctx)
	fmt.Println(len(left.Pending), "left, error:", err)
	// Output:
	// /jobs/backup pending
	// /jobs/backup running
	// /jobs/backup done
	// 0 left, error: <nil>
}

func ExampleRetry() {
	attempts, done := 0, make(chan struct{})
	d, err := keyed.New(keyed.Config[string]{
		Retry: &keyed.Retry{MinDelay: time.Millisecond},
		Handle: func(_ context.Context, key, phase string) error {
			if attempts++; attempts < 3 {
				return errors.New("the disk is busy")
			}
			fmt.Println(key, phase)
			close(done)
			return nil
		},
		OnError: func(key, _ string, err error) { fmt.Println(key, "failed:", err) },
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := d.Submit(context.Background(), "/jobs/backup", "done"); err != nil {
		log.Fatal(err)
	}
	<-done
	// Output:
	// /jobs/backup failed: the disk is busy
	// /jobs/backup failed: the disk is busy
	// /jobs/backup done
}
