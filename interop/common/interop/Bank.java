package interop;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/** The dependency of every consumer. It declines order-2 until the test repairs that consumer. */
final class Bank {
    private static final Set<String> repaired = ConcurrentHashMap.newKeySet();

    static void charge(String consumer, String order) {
        if (order.equals("order-2") && !repaired.contains(consumer)) {
            throw new IllegalStateException("the bank is down");
        }
        System.out.println("processed " + consumer + " " + order);
    }

    /** Keeps a framework's threads from outliving a main thread that failed. */
    static void exitOnFailure() {
        Thread.currentThread().setUncaughtExceptionHandler((thread, failure) -> {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        });
    }

    /** Repairs the consumer that each line of standard input names, until the input ends. */
    static void takeRepairs() throws IOException {
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String consumer; (consumer = input.readLine()) != null; ) {
            repaired.add(consumer);
            System.out.println("repaired " + consumer);
        }
    }
}
