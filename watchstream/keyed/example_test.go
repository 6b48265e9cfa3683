package keyed_test

import (
	"context"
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
