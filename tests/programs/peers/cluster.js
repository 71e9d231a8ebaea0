// cluster.js PORT [alone]: an echo server of two workers, or of one process.
const cluster = require("node:cluster");
const net = require("node:net");

if (cluster.isPrimary && process.argv[3] !== "alone") {
    cluster.fork();
    cluster.fork();
} else {
    net.createServer({noDelay: true}, (socket) => socket.pipe(socket))
        .listen(Number(process.argv[2]), "127.0.0.1");
}
